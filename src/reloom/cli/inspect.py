"""`reloom inspect`."""

from typing import Annotated, Any

from typer import Argument, Option

from reloom.cli.arguments import Config, Drop, From, Json, Set, parse_settings
from reloom.cli.output import by_reason, progress_bar, say, say_json, say_table, say_warnings, size


def inspect(
    path: Annotated[str, Argument(help="A checkpoint's folder or file, its URL, or a Hub id.")],
    from_: From = None,
    config: Config = None,
    set: Set = None,
    drop: Drop = None,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor.")] = False,
    values: Annotated[
        bool, Option("--values", help="Read the values: NaN, infinity, zeros, replicas and checksums.")
    ] = False,
    json: Json = False,
) -> None:
    """Show a checkpoint's layout, architecture, sharding and tensors."""
    from reloom.compare.inspection import inspect as run
    from reloom.compare.sides import Reading

    reading = Reading(from_=from_, config=config, set=parse_settings(set), drop=drop or ())
    with progress_bar() as progress:
        found = run(path, reading, values, progress)
    say_warnings(found["warnings"])
    if json:
        say_json(found)
        return
    say_table(_overview(found))
    if found["architecture"]:
        say("\nArchitecture")
        say_table(found["architecture"].items(), indent="  ")
    if found["saves"]:
        say("\nSaves")
        say_table(
            [
                (s["name"], "complete" if s["complete"] else f"incomplete: {s['problem']}")
                for s in found["saves"]
            ],
            indent="  ",
        )
    if tensors:
        say("\nTensors")
        rows = [
            (role, t["dtype"], t["shape"], ", ".join(t["stored_as"])) for role, t in found["tensors"].items()
        ]
        say_table(rows, indent="  ")
    if values:
        _describe_values(found["values"])
    if found["refusal"]:
        say("\nIn the way of converting it")
        say(f"  {found['refusal']['message']}".replace("\n", "\n  "))


def _describe_values(found: dict[str, Any]) -> None:
    say("\nValues")
    rows = [
        (name, f"{c['nan']:,} NaN, {c['infinite']:,} infinite") for name, c in found["not_finite"].items()
    ]
    say_table([*rows, *((name, "all zeros") for name in found["all_zero"])], indent="  ")
    say_table([(line,) for line in found["damage"]], indent="  ")
    if not rows:
        say("  Every value is finite.")
    if not found["damage"]:
        count = found["checks"]
        say(
            f"  All {count:,} stored checksums and copies are right."
            if count
            else "  It stores no checksums or copies."
        )


def _resumable(state: dict[str, Any] | None) -> str:
    if state is None or state["obstacle"]:
        return f"no: {' '.join(state['obstacle'].split())}" if state else ""
    samples = "" if state["samples"] is None else f", after {state['samples']:,} samples"
    return f"with --optimizer, from step {state['step']:,}{samples}"


def _overview(found: dict[str, Any]) -> list[tuple[str, object]]:
    classes = found["architectures"] if isinstance(found["architectures"], list) else []
    rows = [
        ("Layout", found["layout"]),
        ("Stored as", ", ".join(f"{name} {value}" for name, value in found["details"].items())),
        ("Model", ", ".join(map(str, filter(None, [found["model_type"], *classes])))),
        ("Limits", " ".join((found["obstacle"] or "").split())),
        (
            "Size",
            f"{len(found['tensors']):,} tensors, {found['parameters']:,} parameters, {size(found['bytes'])}",
        ),
        ("Dtypes", ", ".join(f"{name} ({count:,})" for name, count in found["dtypes"].items())),
        ("Resumable", _resumable(found["resumable"])),
        ("On reading", "; ".join(found["changes"])),
        ("Other files", ", ".join(found["companions"])),
        *(("Not carried", line) for line in by_reason(found["left_behind"])),
        *(("Also stored", line) for line in by_reason(found["not_weights"])),
    ]
    return [row for row in rows if row[1]]
