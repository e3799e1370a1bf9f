"""What the commands that write a checkpoint print: a summary of each output, and how to go on."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from typer import Exit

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
from reloom.errors import some

if TYPE_CHECKING:
    from reloom.conversion.convert import Conversion
    from reloom.conversion.report import Report
    from reloom.conversion.runs import Export


def report_on(
    run: Callable[["Conversion"], "Report | Iterator[Export]"],
    conversion: "Conversion",
    dst: str,
    watch: bool,
    json: bool,
) -> None:
    from reloom.storage.urls import without_credentials

    started = time.perf_counter()
    with _saying_how_to_resume(), progress_bar() as progress:
        report = run(replace(conversion, progress=progress))
        if isinstance(report, Iterator):
            _follow(report, watch, conversion.dry_run, json)
            return
    say_warnings([*report.warnings, *_slowness(report, conversion.dry_run)])
    if json:
        say_json(report.as_dict())
    else:
        shown = (
            os.path.abspath(os.path.expanduser(dst))
            if dst.startswith(("~", "-"))
            else without_credentials(dst)
        )
        _summarise(report, shown, None if conversion.dry_run else time.perf_counter() - started)


def _follow(exports: Iterator["Export"], watch: bool, dry_run: bool, json: bool) -> None:
    """Prints each save's outcome as it comes. In JSON, --watch prints a line for each, and otherwise one list."""
    from reloom.conversion.runs import require_all_exported

    outcomes: dict[str, Export] = {}
    slowness: list[str] = []
    started = time.perf_counter()
    for export in exports:
        name, earlier = export.save.name, outcomes.get(export.save.name)
        outcomes[name] = replace(export, report=None) if watch else export  # A watch may go on for months.
        if export.report:
            say_warnings(
                f"{name}: {warning}" for warning in export.report.warnings if not export.report.was_finished
            )
            if not slowness:  # Once is enough for all of a run's saves.
                say_warnings(slowness := _slowness(export.report, dry_run))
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


def _slowness(report: "Report", dry_run: bool) -> list[str]:
    """pip hides the build's own warning. This one is about the install, so it stays out of the report."""
    if not report.changes or report.was_finished or dry_run:
        return []
    from reloom.native.build import FAILURE, LIBRARIES

    if not (failure := LIBRARIES / FAILURE).exists():
        return []
    return [
        "reloom was installed without its compiled code, so it changes values more slowly, with the same result. "
        f"The build said that {failure.read_text(encoding='utf-8')}. Once that is mended, build reloom again with "
        "pip's --force-reinstall --no-deps --no-cache-dir."
    ]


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
    if len(report.sources) > 1:
        origin = printable(some(f"{each['source']} ({each['layout']})" for each in report.sources))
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
        from reloom.layouts.registry import layout_named

        loading = layout_named(report.layout).load_argument(place, report.details)
        say(f"Load it with {loading} and:\n  {' '.join(map(pasteable, report.load_flags))}")
