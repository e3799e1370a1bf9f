"""Prints and draws what `reloom diff --drift` measured."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from reloom.cli.output import printable, say, say_table
from reloom.errors import ReloomError, some

if TYPE_CHECKING:
    from reloom.compare.drift import Drift, Movement


def describe(drift: "Drift", most: int | None) -> None:
    has_base = drift.total.a_from_base is not None
    heading = [
        "Moved",
        "Cosine",
        "Changed",
        *(["A from base", "B from base", "Their cosine"] if has_base else []),
    ]
    rows: list[list[str]] = []
    for title, movements in (("Kind", drift.by_kind), ("Layer", drift.by_layer)):
        shown = _furthest(movements, most)
        rows += [[""] * (len(heading) + 1), [title, *heading]]
        rows += [[name, *_cells(movement, has_base)] for name, movement in shown.items()]
        if rest := len(movements) - len(shown):
            rows.append([f"{rest:,} more (--all)", *[""] * len(heading)])
    say("\nDrift from A to B, where Moved is |B - A| / |A|")
    say_table([*rows, [""] * (len(heading) + 1), ["All", *_cells(drift.total, has_base)]], indent="  ")
    if drift.not_compared:
        say(f"\nNot measured, as the shapes do not fit: {printable(some(drift.not_compared))}")
    if drift.rows_compared:
        count = next(iter(drift.rows_compared.values()))
        say(
            f"\n{printable(some(drift.rows_compared))}: only the {count:,} tokens that both have are compared."
        )


def _furthest(movements: Mapping[str, "Movement"], most: int | None) -> dict[str, "Movement"]:
    """A long table keeps the rows that moved most, in their own order."""
    ranked = sorted(movements, key=lambda name: -(movements[name].relative_norm or 0))[: most and 2 * most]
    return {name: movement for name, movement in movements.items() if name in ranked}


def _cells(movement: "Movement", has_base: bool) -> list[str]:
    figures = [(movement.relative_norm, ".3g"), (movement.cosine, ".6f"), (movement.changed, ".1%")]
    if has_base:
        figures += [
            (movement.a_from_base, ".3g"),
            (movement.b_from_base, ".3g"),
            (movement.cosine_of_changes, ".3f"),
        ]
    return ["-" if figure is None else format(figure, form) for figure, form in figures]


def require_drawable(file: str) -> None:
    """It is asked before the checkpoints are read, which may take long."""
    from reloom.compare.heat_map import require_plotting

    require_plotting()
    if not file.lower().endswith(".svg") or not Path(file).expanduser().parent.is_dir():
        raise ReloomError(f"--svg {file} must end in .svg, and lie in a folder that exists.", code="usage")


def draw(drift: "Drift", file: str) -> None:
    try:
        Path(file).expanduser().write_text(drift.svg(), encoding="utf-8")
    except OSError as error:
        raise ReloomError(f"{file} cannot be written: {error.strerror}.", code="storage") from None
