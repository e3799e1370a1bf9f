"""`reloom convert`."""

import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from reloom.cli.arguments import Config, Drop, From, Json, Set, parse_settings
from reloom.cli.output import by_reason, printable, progress_bar, say, say_json, say_warnings, size

if TYPE_CHECKING:
    from reloom.pipeline.report import Report


def convert(
    src: Annotated[str, Argument(help="A checkpoint's folder or file, its URL, or a Hub id.")],
    dst: Annotated[str, Argument(help="The folder to create, or its URL.")],
    to: Annotated[str, Option(metavar="LAYOUT", help="The layout to write; see `reloom layouts`.")] = "hf",
    from_: From = None,
    config: Config = None,
    set: Set = None,
    dtype: Annotated[str | None, Option(metavar="TYPE", help="Cast to bf16, fp16, fp32 or fp64.")] = None,
    drop: Drop = None,
    max_shard_size: Annotated[
        str | None, Option(metavar="SIZE", help="Largest file of weights [5GB].")
    ] = None,
    pad_vocab_multiple: Annotated[
        int | None, Option(metavar="N", help="Pad the vocabulary to a multiple of N (in Megatron, N x TP).")
    ] = None,
    tp: Annotated[int | None, Option(metavar="N", help="Megatron: tensor-parallel size.")] = None,
    pp: Annotated[int | None, Option(metavar="N", help="Megatron: pipeline stages.")] = None,
    vpp: Annotated[int | None, Option(metavar="N", help="Megatron: virtual stages per rank.")] = None,
    ep: Annotated[int | None, Option(metavar="N", help="Megatron: expert-parallel size.")] = None,
    etp: Annotated[
        int | None, Option(metavar="N", help="Megatron: expert tensor-parallel size [TP].")
    ] = None,
    stage_layers: Annotated[
        str | None, Option(metavar="1,3,2", help="Megatron: layers in each stage.")
    ] = None,
    impl: Annotated[
        str | None, Option(metavar="NAME", help="Megatron: names of transformer_engine (default) or local.")
    ] = None,
    grouped_gemm: Annotated[
        bool, Option("--grouped-gemm", help="Megatron: names of grouped experts.")
    ] = False,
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
            max_shard_size=max_shard_size,
            pad_vocab_multiple=pad_vocab_multiple,
            tp=tp,
            pp=pp,
            vpp=vpp,
            ep=ep,
            etp=etp,
            stage_layers=stage_layers,
            impl=impl,
            grouped_gemm=grouped_gemm,
            check=check,
            dry_run=dry_run,
            overwrite=overwrite,
            resume=resume,
            workers=workers,
            ray=ray,
            progress=progress,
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
