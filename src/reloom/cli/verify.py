"""`reloom verify`."""

import math
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from reloom.cli import sides
from reloom.cli.arguments import Json
from reloom.cli.output import DIFFERENT, printable, say, say_json, say_table, say_warnings
from reloom.errors import ReloomError, some

if TYPE_CHECKING:
    from reloom.live.verify import Stage, Verification

_WIDTH = 20  # of a full bar
_SMALLEST, _DECADES = 1e-8, 10


def verify(
    a: sides.Checkpoint,
    b: sides.Checkpoint,
    atol: sides.Atol = 1e-5,
    rtol: sides.Rtol = 0.0,
    tokens: Annotated[
        int | None, Option(metavar="N", help="Length of the input [up to 128, or 1,024 of a text].")
    ] = None,
    text: Annotated[
        str | None, Option(metavar="FILE", help="Run on this text, and not on random tokens.")
    ] = None,
    dtype: Annotated[str, Option(metavar="TYPE", help="Run both models in fp32, bf16 or fp16.")] = "fp32",
    from_: sides.From = None,
    config: sides.Config = None,
    set: sides.Set = None,
    drop: sides.Drop = None,
    json: Json = False,
) -> None:
    """Run two checkpoints on the same input, and name the first layer that diverges.

    Both are read by reloom and run by transformers on the CPU; no other framework runs. Exits with 0 if
    they agree, 1 if they diverge, and 2 if either is refused. An option's value applies to both, unless it
    starts with a: or b:.
    """
    try:
        from reloom.live.verify import verify as run
    except ModuleNotFoundError as error:
        raise ReloomError(
            f"verify needs {error.name}, which `pip install 'reloom[torch]'` adds. `reloom diff` works without it.",
            code="dependency",
        ) from None

    from reloom.storage.location import Location

    reading = sides.reading_keywords(from_, config, set, drop)
    reading["text"] = None if text is None else Location.of(text).read_text()
    result = run(a, b, atol=atol, rtol=rtol, tokens=tokens, dtype=dtype, **reading)
    say_warnings(result.warnings)
    if json:
        say_json(result.as_dict())
    else:
        _describe(result)
    if not result.equal:
        raise Exit(DIFFERENT)


def _describe(result: "Verification") -> None:
    sides.say_sides(result.a, result.b)
    say(result.method)
    sides.say_settings("Settings that change the arithmetic", result.settings)
    say()
    scale = f"{_SMALLEST:.0e}".ljust(_WIDTH - 5) + f"{_SMALLEST * 10**_DECADES:.0e}"
    rows = [_row(stage, stage.name == result.first_divergence) for stage in result.stages]
    say_table([("Stage", "Largest error", f" {scale}", ""), *rows], indent="  ")
    if found := result.predictions:
        say(
            f"\nKL divergence of B from A: {found.kl_divergence:.3g} on average, "
            f"{found.largest_kl_divergence:.3g} at most"
        )
        say(f"Same top token: {found.top_token_agreement:.1%} of {found.positions:,} positions")
        if found.losses:
            say("Loss on the text: {:.4f} for A, {:.4f} for B".format(*found.losses))
    tolerance = f"atol {result.atol:g}" + (f", rtol {result.rtol:g}" if result.rtol else "")
    if result.equal:
        say(f"\nThe models agree at every stage ({tolerance}).")
        return
    say(f"\nThe models diverge, first at {result.first_divergence} ({tolerance}).")
    if result.a.dtype != result.b.dtype:
        say(f"A is {result.a.dtype} and B {result.b.dtype}; --dtype with the narrower rounds both alike.")
    if result.settings:
        names = printable(some(setting.name for setting in result.settings))
        say(
            f"The settings differ ({names}), which may be the whole cause. --set b:KEY=VALUE changes one of B's."
        )
    else:
        say("`reloom diff` names the tensors that differ, and the likely cause.")


def _row(stage: "Stage", is_first: bool) -> tuple[str, ...]:
    error = stage.largest_error
    length = math.ceil(math.log10(max(error, _SMALLEST) / _SMALLEST) / _DECADES * _WIDTH) if error else 0
    bar = "#" * min(_WIDTH, length)
    remarks = filter(None, ["<- first to diverge" if is_first else "", stage.problem])
    return stage.name, "-" if error is None else f"{error:.2g}", f"|{bar:<{_WIDTH}}|", "; ".join(remarks)
