"""A training run's saves: listing them, and exporting each into a folder of its own."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from reloom.conversion.destination import draft_for
from reloom.conversion.report import Report
from reloom.errors import ReloomError, StorageError, some
from reloom.layouts.registry import saves_in
from reloom.layouts.saves import Save
from reloom.storage.location import Location

Iterations: TypeAlias = str | int | Iterable[int | str]


@dataclass(frozen=True)
class Export:
    """What became of one save. With neither a report nor a refusal, it is unfinished and was passed over."""

    save: Save
    destination: Location
    report: Report | None = None
    refusal: ReloomError | None = None
    is_final: bool = False  # The refusal will not be tried again.


Convert: TypeAlias = Callable[[Location, Location], Report]


def export_saves(
    run: Location, destination: Location, iterations: Iterations | None, convert: Convert
) -> Iterator[Export]:
    """One save's refusal does not stop the others."""
    for save in chosen_saves(run, wanted_saves(iterations)):
        yield Export(save, destination / save.name) if save.unfinished else export(save, destination, convert)


def export(save: Save, destination: Location, convert: Convert) -> Export:
    folder = (destination / save.name).afresh()
    try:
        return Export(save, folder, convert(save.path.afresh(), folder))
    except ReloomError as refusal:
        with suppress(StorageError):
            run = save.path.parent.afresh()
            if run.is_dir() and not any(f"{name}.".startswith(f"{save.name}.") for name in run.names()):
                return given_up(save, destination)
        return Export(save, folder, refusal=refusal.with_traceback(None))


def given_up(save: Save, destination: Location) -> Export:
    """The run has deleted this save, so the work on it can never be finished."""
    draft = draft_for(folder := (destination / save.name).afresh())
    with suppress(ReloomError, OSError):
        if draft.partial.is_dir():
            with draft.claimed():
                # Otherwise it holds the only whole copy.
                if not (draft.journal.stamps or draft.journal.cleared):
                    draft.discard()
    return Export(
        save,
        folder,
        refusal=ReloomError(f"The run no longer has {save.name}.", code="not_found"),
        is_final=True,
    )


def wanted_saves(iterations: Iterations | None) -> set[str]:
    """Gives names, and numbers without leading zeros. None at all stands for every save."""
    if iterations is None or (isinstance(iterations, str) and iterations.strip().lower() == "all"):
        return set()
    listed = [iterations] if isinstance(iterations, str | int) else iterations
    words = [word for item in listed for word in str(item).replace(",", " ").split()]
    if not words:
        raise ReloomError("--iterations takes `all` or a list such as 1000,2000.", code="usage")
    return {word.lstrip("0") or "0" if word.isdecimal() else word for word in words}


def words_for(save: Save) -> set[str]:
    return {save.name, str(save.number)}


def chosen_saves(run: Location, wanted: set[str]) -> list[Save]:
    saves = saves_in(run)
    if not saves:
        raise ReloomError(f"{run} is not a run's folder: it holds no saves.", code="not_found")
    if absent := wanted - {word for save in saves for word in words_for(save)}:
        raise ReloomError(
            f"{run} has no save {some(sorted(absent))}. It has: {some(save.name for save in saves)}.",
            code="not_found",
        )
    chosen = [save for save in saves if not wanted or words_for(save) & wanted]
    unfinished = [save for save in chosen if save.unfinished]
    if unfinished and (wanted or unfinished == chosen):
        raise ReloomError(
            f"{unfinished[0].path} is not complete: {unfinished[0].unfinished}. --watch waits for it.",
            code="unfinished_save",
        )
    return chosen


def require_all_exported(exports: Iterable[Export]) -> None:
    if failed := [(export.save.name, export.refusal) for export in exports if export.refusal]:
        name, refusal = failed[0]
        raise ReloomError(
            f"Not exported: {some(name for name, _ in failed)}.\n{name}: {refusal}",
            code=refusal.code,
            accept=refusal.accept,
        )
