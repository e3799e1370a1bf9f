"""A training run's saves: listing them, and exporting each into a folder of its own."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from reloom.conversion.report import Report
from reloom.errors import ReloomError, some
from reloom.layouts.registry import saves_in
from reloom.layouts.saves import Save
from reloom.storage.location import Location

Iterations: TypeAlias = str | int | Iterable[int | str]

POLL_SECONDS = 5.0
_LONGEST_PAUSE_POLLS = 120


@dataclass(frozen=True)
class Export:
    """What became of one save. With neither a report nor a refusal, it is unfinished and was passed over."""

    save: Save
    destination: Location
    report: Report | None = None
    refusal: ReloomError | None = None


def export_saves(
    run: Location,
    destination: Location,
    iterations: Iterations | None,
    watch: bool,
    convert: Callable[[Location, Location], Report],
) -> Iterator[Export]:
    """One save's refusal does not stop the others. With `watch`, this ends only if the saves were named."""
    wanted = _wanted(iterations)
    if not watch:
        for save in _chosen(run, wanted):
            yield (
                Export(save, destination / save.name)
                if save.unfinished
                else _export(save, destination, convert)
            )
        return
    if run.is_file():
        raise ReloomError(f"{run} is a file, and --watch follows a run's folder.", code="usage")
    done: dict[str, Save] = {}
    failures: dict[str, tuple[int, int]] = {}  # by name: how often, and the poll at which to try again
    for poll in itertools.count():
        for save in _polled(run):
            count, due = failures.get(save.name, (0, 0))
            if save.unfinished or save.name in done or poll < due or (wanted and not _words(save) & wanted):
                continue
            export = _export(save, destination, convert)
            if export.refusal:
                failures[save.name] = count + 1, poll + min(2**count, _LONGEST_PAUSE_POLLS)
            else:
                done[save.name] = save
            yield export
        if wanted and wanted <= {word for save in done.values() for word in _words(save)}:
            return
        time.sleep(POLL_SECONDS)


def _polled(run: Location) -> list[Save]:
    try:
        return saves_in(run.afresh())
    except ReloomError as refusal:
        if refusal.code not in ("storage", "not_found", "source_changed"):
            raise
        return []  # the run is deleting an old save, or its storage is away for a moment


def _export(save: Save, destination: Location, convert: Callable[[Location, Location], Report]) -> Export:
    folder = (destination / save.name).afresh()
    try:
        return Export(save, folder, convert(save.path.afresh(), folder))
    except ReloomError as refusal:
        return Export(save, folder, refusal=refusal)


def _wanted(iterations: Iterations | None) -> set[str]:
    """Numbers without leading zeros, and names. Empty for all."""
    if iterations is None or (isinstance(iterations, str) and iterations.strip().lower() == "all"):
        return set()
    listed = [iterations] if isinstance(iterations, str | int) else iterations
    words = [word for item in listed for word in str(item).replace(",", " ").split()]
    if not words:
        raise ReloomError("--iterations takes `all` or a list such as 1000,2000.", code="usage")
    return {word.lstrip("0") or "0" if word.isdecimal() else word for word in words}


def _words(save: Save) -> set[str]:
    return {save.name, str(save.number)}


def _chosen(run: Location, wanted: set[str]) -> list[Save]:
    saves = saves_in(run)
    if not saves:
        raise ReloomError(
            f"{run} is not a run's folder: it holds no saves for --iterations.", code="not_found"
        )
    if absent := wanted - {word for save in saves for word in _words(save)}:
        raise ReloomError(
            f"{run} has no save {some(sorted(absent))}. It has: {some(save.name for save in saves)}.",
            code="not_found",
        )
    chosen = [save for save in saves if not wanted or _words(save) & wanted]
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
            f"Not exported: {some(name for name, _ in failed)}.\n{name}: {refusal}", code=refusal.code
        )
