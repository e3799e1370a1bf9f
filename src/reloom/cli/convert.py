"""`reloom convert`."""

import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand, TyperOption

from reloom.cli.arguments import Config, Drop, From, Json, Set, parse_settings
from reloom.cli.output import by_reason, printable, progress_bar, say, say_json, say_warnings, size

if TYPE_CHECKING:
    from reloom.pipeline.report import Report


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
    set: Set = None,
    dtype: Annotated[str | None, Option(metavar="TYPE", help="Cast to bf16, fp16, fp32 or fp64.")] = None,
    drop: Drop = None,
    check: Annotated[
        bool, Option("--check", help="Read the output back and compare every bit before publishing it.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Plan and report, but write nothing.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace DST once the new output is whole.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Finish an interrupted conversion to DST.")] = False,
    workers: Annotated[int | None, Option(metavar="N", help="Threads [the cores, up to 4].")] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Run on a Ray cluster: HOST:PORT, auto, or local to start one."),
    ] = None,
    json: Json = False,
) -> None:
    """Convert a checkpoint to another layout, sharding or dtype."""
    from reloom.pipeline.convert import convert as run
    from reloom.storage.urls import without_credentials

    started = time.perf_counter()
    with _saying_how_to_resume(), progress_bar() as progress:
        report = run(
            src,
            dst,
            to,
            from_=from_,
            config=config,
            set=parse_settings(set),
            drop=drop or (),
            dtype=dtype,
            check=check,
            dry_run=dry_run,
            overwrite=overwrite,
            resume=resume,
            workers=workers,
            ray=ray,
            progress=progress,
            **context.meta[_LAYOUT_OPTIONS],
        )
    say_warnings(report.warnings)
    if json:
        say_json(report.as_dict())
    else:
        _summarise(
            report, printable(without_credentials(dst)), None if dry_run else time.perf_counter() - started
        )


@contextmanager
def _saying_how_to_resume() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a machine is pre-empted
    try:
        yield
    except (KeyboardInterrupt, SystemExit) as stop:  # Ray makes SIGTERM the latter
        say(" ".join(["reloom: Interrupted.", *getattr(stop, "__notes__", [])]), error=True)
        raise Exit(128 + signal.SIGINT) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _summarise(report: "Report", dst: str, seconds: float | None) -> None:
    details = "".join(f", {name} {value}" for name, value in report.details.items())
    say(
        f"{'Would write' if seconds is None else 'Wrote'} {dst}: {report.layout}{details}; from {report.source_layout}"
    )
    say(
        f"  {len(report.origins):,} tensors, {report.parameters:,} parameters, {size(sum(report.files.values()))}"
        + ("" if seconds is None else f", in {seconds:.1f} s")
    )
    say(f"  Values: {printable('; '.join(report.changes)) or 'kept bit for bit'}")
    for line in by_reason(report.dropped):
        say(f"  Left out: {line}")
    if report.load_flags:
        say(f"Load it with --load {shlex.quote(dst)} and:\n  {report.load_command}")
