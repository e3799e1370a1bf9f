"""`reloom diff`."""

from collections import Counter
from math import isfinite, prod
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from reloom.cli import drifts, sides
from reloom.cli.arguments import Json
from reloom.cli.output import DIFFERENT, printable, progress_bar, say, say_json, say_table, say_warnings
from reloom.errors import some

if TYPE_CHECKING:
    from reloom.compare.result import Diff, TensorDifference

_LISTED = 20


def diff(
    a: sides.Checkpoint,
    b: sides.Checkpoint,
    atol: sides.Atol = 0.0,
    rtol: sides.Rtol = 0.0,
    from_: sides.From = None,
    config: sides.Config = None,
    set: sides.Set = None,
    drop: sides.Drop = None,
    optimizer: Annotated[
        bool,
        Option("--optimizer", help="Compare master weights, moments, the step and the groups' settings."),
    ] = False,
    drift: Annotated[
        bool, Option("--drift", help="Say how far B moved from A, by layer and kind of tensor.")
    ] = False,
    svg: Annotated[str | None, Option(metavar="FILE.svg", help="Draw the drift as a heat map.")] = None,
    base: Annotated[
        str | None,
        Option(metavar="PATH|HUB_ID", help="An adapter's base. --drift measures both from it too."),
    ] = None,
    all: Annotated[bool, Option("--all", help=f"List every difference, not the first {_LISTED}.")] = False,
    workers: Annotated[
        int | None, Option(metavar="N", help="Threads [as many as the storage rewards].")
    ] = None,
    json: Json = False,
) -> None:
    """Compare the settings and tensors of two checkpoints, in any layouts.

    Exits with 0 if they are the same model, 1 if they differ or either is damaged, and 2 if either is
    refused. An option's value applies to both, unless it starts with a: or b:.
    """
    from reloom.compare.diff import diff as run

    if svg is not None:
        drifts.require_drawable(svg)
    reading = sides.reading_keywords(from_, config, set, drop)
    reading.update(base=base, drift=drift or svg is not None)
    with progress_bar() as progress:
        result = run(
            a, b, atol=atol, rtol=rtol, optimizer=optimizer, workers=workers, progress=progress, **reading
        )
    say_warnings(result.warnings)
    if svg is not None and result.drift:
        drifts.draw(result.drift, svg)
    if json:
        say_json(result.as_dict())
    else:
        _describe(result, None if all else _LISTED)
    if not result.equal:
        raise Exit(DIFFERENT)


def _describe(result: "Diff", most: int | None) -> None:
    sides.say_sides(result.a, result.b)
    sides.say_settings("Settings that change the arithmetic", [s for s in result.settings if s.arithmetic])
    sides.say_settings("Settings that do not", [s for s in result.settings if not s.arithmetic])
    if result.files:
        say("\nTokenizer, chat templates and other files that differ")
        say_table([(file.name, file.detail) for file in result.files], indent="  ")
    if result.drift:
        drifts.describe(result.drift, most)
    elif result.tensors:
        say("\nTensors that differ")
        heading = ("Tensor", "Values", "Largest error", "First at", "Likely cause")
        say_table([heading, *map(_row, result.tensors[:most])], indent="  ")
        _say_rest(len(result.tensors), most)
    if causes := Counter(tensor.cause.kind for tensor in result.tensors if tensor.cause):
        say("\nLikely causes")
        say_table([(kind, _count(count, "tensor")) for kind, count in causes.most_common()], indent="  ")
    for letter, names in (("A", result.only_in_a), ("B", result.only_in_b)):
        if names:
            say(f"\nOnly in {letter}: {printable(some(names, most or len(names)))}")
    if result.damage:
        say("\nDamage")
        say_table([(line,) for line in result.damage[:most]], indent="  ")
        _say_rest(len(result.damage), most)
    say(f"\n{_verdict(result)}")


def _say_rest(count: int, most: int | None) -> None:
    if most and count > most:
        say(f"  and {count - most:,} more, which --all lists")


def _row(tensor: "TensorDifference") -> tuple[str, ...]:
    cause = f"{tensor.cause.kind}: {tensor.cause.detail}" if tensor.cause else ""
    if tensor.first_position is None:
        return tensor.name, "shape {} against {}".format(*map(list, tensor.shapes)), "", "", cause
    values = f"{tensor.count:,} of {prod(tensor.shapes[0]):,}"
    is_finite = all(map(isfinite, tensor.first_values or ())) and not cause.startswith("not finite")
    error = f"{tensor.largest_error:.3g}" if is_finite else "not finite"
    return tensor.name, values, error, str(list(tensor.first_position)), cause


def _verdict(result: "Diff") -> str:
    if not result.equal:
        counts = {
            "setting": sum(setting.arithmetic for setting in result.settings),
            "unmatched tensor": len(result.only_in_a) + len(result.only_in_b),
            "failed check": len(result.damage),
        }
        rest = "".join(f", {_count(count, noun)}" for noun, count in counts.items() if count)
        verdict = f"Different: {len(result.tensors):,} of {_count(result.compared, 'tensor')}{rest}."
        kinds = {tensor.cause and tensor.cause.kind for tensor in result.tensors}
        is_quantised = not rest and kinds - {"rounded"} == {"quantised"}
        return verdict + ("\nOne is exactly the other, quantised." if is_quantised else "")
    how = "have the same values"
    if result.largest_error:
        how = f"agree within the tolerance (largest error {result.largest_error:.3g})"
    dtypes = f", {result.other_dtype:,} of them in another dtype" if result.other_dtype else ""
    checks = f"; {result.checks:,} stored checksums and copies are right" if result.checks else ""
    others = [file.name for file in result.files]
    others += [setting.name for setting in result.settings if setting.name.endswith("_token_id")]
    caveat = f"\nThe two may still treat text differently: see {printable(some(others))}." if others else ""
    return f"Equal: all {result.compared:,} tensors {how}{dtypes}{checks}.{caveat}"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
