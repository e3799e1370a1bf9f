"""`reloom convert`."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand, TyperOption

from reloom.cli.arguments import Config, Drop, From, Json, Set, parse_settings
from reloom.cli.output import (
    INTERRUPTED,
    by_reason,
    pasteable,
    printable,
    progress_bar,
    say,
    say_json,
    say_json_line,
    say_warnings,
    size,
)

if TYPE_CHECKING:
    from reloom.conversion.report import Report
    from reloom.conversion.runs import Export


_LAYOUT_OPTIONS = "reloom.layout_options"


class WithLayoutOptions(TyperCommand):
    """Gains the layouts' flags only when it is used, since importing the layouts would slow `reloom --help`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from reloom.layouts.registry import declared_options

        declared = declared_options()
        self.params = [param for param in self.params if param.name not in declared] + [
            TyperOption(
                param_decls=[name, option.flag],
                type=option.kind,
                is_flag=option.kind is bool or None,
                metavar=option.metavar or None,
                help=f"{option.help} For --to {', '.join(takers)}.",
            )
            for name, (option, takers) in declared.items()
        ]
        rest = super().parse_args(ctx, args)
        ctx.meta[_LAYOUT_OPTIONS] = {name: ctx.params.pop(name) for name in declared}
        return rest


def convert(
    context: Context,
    src: Annotated[str, Argument(help="A checkpoint's folder or file, its URL, or a Hub id.")],
    dst: Annotated[str, Argument(help="The folder to create, or its URL.")],
    to: Annotated[str, Option(metavar="LAYOUT", help="The layout to write; see `reloom layouts`.")] = "hf",
    from_: From = None,
    config: Config = None,
    base: Annotated[
        str | None,
        Option(
            metavar="PATH|HUB_ID",
            help="An adapter's base [the one that it records], or the model with a run's vision tower.",
        ),
    ] = None,
    set: Set = None,
    dtype: Annotated[str | None, Option(metavar="TYPE", help="Cast to bf16, fp16, fp32 or fp64.")] = None,
    drop: Drop = None,
    pick: Annotated[
        str | None, Option(metavar="NAME", help="Which of several adapters or sets of weights, such as ema.")
    ] = None,
    accept: Annotated[
        list[str] | None, Option(metavar="NAME", help="Take a difference that a refusal named. Repeatable.")
    ] = None,
    optimizer: Annotated[
        bool, Option("--optimizer", help="Carry the training state too: master weights, moments, step.")
    ] = False,
    check: Annotated[
        bool, Option("--check", help="Read the output back and compare every bit before publishing it.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Plan and report, but write nothing.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the checkpoint in DST once the new output is whole.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Finish an interrupted conversion to DST, if it is not finished.")
    ] = False,
    iterations: Annotated[
        str | None,
        Option(metavar="all|N,M", help="SRC is a run: export these saves, each to a folder in DST."),
    ] = None,
    watch: Annotated[
        bool, Option("--watch", help="SRC is a live run: export each save once it is complete.")
    ] = False,
    workers: Annotated[
        int | None, Option(metavar="N", help="Threads [as many as the storage rewards].")
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, auto, or local to start one."),
    ] = None,
    json: Json = False,
) -> None:
    """Convert a checkpoint to another layout, sharding or dtype."""
    from reloom.conversion.convert import Conversion
    from reloom.storage.urls import without_credentials

    conversion = Conversion.of(
        to,
        from_=from_,
        config=config,
        base=base,
        set=parse_settings(set),
        drop=drop or (),
        pick=pick,
        accept=accept or (),
        dtype=dtype,
        optimizer=optimizer,
        check=check,
        dry_run=dry_run,
        overwrite=overwrite,
        resume=resume,
        workers=workers,
        ray=ray,
        **context.meta[_LAYOUT_OPTIONS],
    )
    started = time.perf_counter()
    with _saying_how_to_resume(), progress_bar() as progress:
        conversion = replace(conversion, progress=progress)
        if iterations is not None or watch:
            _follow(conversion.run_on_saves(src, dst, iterations, watch), watch, dry_run, json)
            return
        report = conversion.run(src, dst)
    say_warnings(report.warnings)
    if json:
        say_json(report.as_dict())
    else:
        shown = (
            os.path.abspath(os.path.expanduser(dst))
            if dst.startswith(("~", "-"))
            else without_credentials(dst)
        )
        _summarise(report, shown, None if dry_run else time.perf_counter() - started)


def _follow(exports: Iterator["Export"], watch: bool, dry_run: bool, json: bool) -> None:
    """Prints each save's outcome as it comes. In JSON, --watch prints a line for each, and otherwise one list."""
    from reloom.conversion.runs import require_all_exported

    outcomes: dict[str, Export] = {}
    started = time.perf_counter()
    for export in exports:
        name, earlier = export.save.name, outcomes.get(export.save.name)
        outcomes[name] = replace(export, report=None) if watch else export  # A watch may go on for months.
        if export.report:
            say_warnings(
                f"{name}: {warning}" for warning in export.report.warnings if not export.report.was_finished
            )
            if not json:
                seconds = None if dry_run else 0.0 if watch else time.perf_counter() - started
                _summarise(export.report, str(export.destination), seconds)
            elif watch:
                say_json_line(export.report.as_dict())
        elif not export.refusal:
            place = export.save.path if watch else name
            say_warnings(
                [f"{place} is {'waited for' if watch else 'passed over'}, as {export.save.unfinished}."]
            )
        elif not earlier or str(earlier.refusal) != str(export.refusal):
            later = ", and will be tried again" if watch and not export.is_final else ""
            say_warnings([f"{name} is not exported{later}: {export.refusal}"])
            if json and watch:
                say_json_line(export.refusal.as_dict() | {"iteration": name})
        sys.stdout.flush()
        started = time.perf_counter()
    require_all_exported(outcomes.values())
    if json and not watch:
        say_json([export.report.as_dict() for export in outcomes.values() if export.report])


@contextmanager
def _saying_how_to_resume() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a machine is pre-empted
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:  # Ray makes SIGTERM the latter
        say(" ".join(["reloom: Interrupted.", *getattr(stop, "__notes__", [])]), error=True)
        raise Exit(INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _summarise(report: "Report", dst: str, seconds: float | None) -> None:
    place, details = pasteable(dst), "".join(f", {name} {value}" for name, value in report.details.items())
    origin = printable(", ".join(filter(None, [report.source_layout, report.iteration])))
    verb = "Already wrote" if report.was_finished else "Would write" if seconds is None else "Wrote"
    say(f"{verb} {place}: {report.layout}{details}; from {origin}")
    say(
        f"  {report.tensors:,} tensors, {report.parameters:,} parameters, {size(sum(report.files.values()))}"
        + (f", in {seconds:.1f} s" if seconds and not report.was_finished else "")
    )
    checked = "; read back, and --check passed" if report.checked else ""
    say(f"  Values: {printable('; '.join(report.changes)) or 'kept bit for bit'}{checked}")
    for line in by_reason(report.dropped):
        say(f"  Left out: {line}")
    if report.carried:
        say(f"  Files carried: {printable(', '.join(report.carried))}")
    if report.left_behind:
        say(f"  Files not carried: {'; '.join(by_reason(report.left_behind))}")
    if report.load_flags:
        say(f"Load it with --load {place} and:\n  {' '.join(map(pasteable, report.load_flags))}")
