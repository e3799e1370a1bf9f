"""A conversion: plan the whole output, then stream it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from reloom.conversion.destination import destination_at, draft_for, require_apart
from reloom.conversion.identity import fingerprint
from reloom.conversion.planning import plan_conversion
from reloom.conversion.publishing import Publication, refusing_to_write
from reloom.conversion.replacing import require_replaceable
from reloom.conversion.report import Report
from reloom.conversion.runs import Export, Iterations, export_saves
from reloom.conversion.watching import Watch
from reloom.errors import ReloomError
from reloom.model.model import Model
from reloom.model.source import LIVE, PathLike
from reloom.opening.checkpoints import Opening
from reloom.opening.targets import target_for
from reloom.steps.base import Target
from reloom.storage.location import Location, noting_files
from reloom.storage.page_cache import sparing_the_cache
from reloom.workers.threads import Cluster, Progress, Threads, checked_workers, default_workers

READING = ("from_", "config", "base", "set", "drop", "pick", "optimizer")
_RUNNING = ("check", "dry_run", "overwrite", "resume", "ray", "progress", "change")


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """All that was asked for, but for the two places."""

    opening: Opening
    target: Target
    workers: int | None
    check: bool = False
    dry_run: bool = False
    overwrite: bool = False
    resume: bool = False
    ray: str | None = None
    progress: Progress | None = None
    change: Callable[[Model, Target], Model] | None = None  # It makes a new model of the source.

    @classmethod
    def of(cls, to: str, *, workers: int | None = None, **keywords: Any) -> "Conversion":
        reading, running = (
            {name: keywords.pop(name) for name in names if name in keywords} for names in (READING, _RUNNING)
        )
        target = target_for(to, **keywords)
        unmerged = None if running.get("change") else target.unmerged
        opening = Opening(**reading, download=not running.get("dry_run"), unmerged=unmerged)
        return cls(opening=opening, target=target, workers=checked_workers(workers), **running)

    def run(self, src: PathLike | Location, dst: PathLike | Location) -> Report:
        require_apart(destination_at(dst), Location.of(src))
        return self.write(partial(self.opening.model, src), dst)

    @sparing_the_cache()  # Opening counts too, since the kernel reads ahead of every header.
    def write(
        self,
        open_it: Callable[[], Model],
        dst: PathLike | Location,
        cluster: AbstractContextManager[Cluster | None] | None = None,
    ) -> Report:
        destination, target = destination_at(dst), self.target
        with refusing_to_write(destination):
            draft = draft_for(destination)
            # Before any download. Otherwise the journal or the stored report decides.
            if not (self.resume or draft.partial.is_dir()) and draft.is_occupied():
                require_replaceable(destination, self.overwrite)
        with noting_files() as files:
            model = self.change(open_it(), target) if self.change else open_it()
            files |= model.source.files
            source = replace(model.source, files=files)
            plan = plan_conversion(replace(model, source=source), target)
        require_apart(destination, source.path, files)
        options = {name: value for name, value in vars(target.options).items() if value is not None}
        options |= {
            "to": target.layout.name,
            "from": source.layout,
            "dtype": target.dtype,
            "check": self.check,
            **source.options,
        }
        stamps = {str(file): file.stamp() for file in files}
        plan = plan.reporting(fingerprint=fingerprint(source, options))
        if self.dry_run:
            return plan.report
        with cluster or self.cluster() as machines:
            report = Publication(
                plan=plan,
                draft=draft,
                stamps=stamps,
                options=options,
                check=self.check,
                overwrite=self.overwrite,
                resume=self.resume,
                workers=machines or Threads(self.workers, [destination, *files]),
                progress=self.progress or (lambda step, done, total: None),
                can_resume=source.layout != LIVE,
            ).run()
        return plan.measured(report)

    def run_on_saves(
        self, run: PathLike, dst: PathLike, iterations: Iterations | None, watch: bool
    ) -> Iterator[Export]:
        if watch:
            return Watch(Location.of(run), destination_at(dst), self._export).exports(iterations)
        return export_saves(Location.of(run), destination_at(dst), iterations, self._export)

    def _export(self, save: Location, folder: Location) -> Report:
        return self.finishing(lambda conversion: conversion.run(save.afresh(), folder.afresh()))

    def finishing(self, attempt: Callable[["Conversion"], Report]) -> Report:
        """Goes on with earlier work if it can, and with `overwrite` starts again if it cannot."""
        try:
            return attempt(replace(self, resume=True))
        except ReloomError as refusal:
            if refusal.code != "cannot_resume" or not self.overwrite:
                raise
            return attempt(replace(self, resume=False))

    def cluster(self) -> AbstractContextManager[Cluster | None]:
        if self.ray is None:
            return nullcontext()
        from reloom.workers.ray_cluster import connected

        return connected(self.ray, self.workers or default_workers())
