"""A conversion: plan the whole output, then stream it."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import MISSING, dataclass, fields, replace
from functools import partial
from typing import Any

from reloom.conversion.destination import destination_at, draft_for, require_apart
from reloom.conversion.identity import fingerprint
from reloom.conversion.planning import plan_conversion
from reloom.conversion.publishing import Publication, refusing_to_write
from reloom.conversion.replacing import require_replaceable
from reloom.conversion.report import Report
from reloom.conversion.runs import Export, Iterations, export_saves, require_all_exported
from reloom.errors import ReloomError
from reloom.layouts.base import Layout, Options
from reloom.layouts.registry import layout_named, options_for
from reloom.opening.checkpoints import PathLike, Source, open_source
from reloom.steps.optimizer_state import open_with_state
from reloom.storage.location import Location, noting_files
from reloom.tensor.dtypes import DType, parse_float_dtype
from reloom.workers.threads import Cluster, Progress, Threads, checked_workers, default_workers

LIVE = "live"  # the layout that a report names for a model in memory


def convert(
    src: PathLike,
    dst: PathLike,
    to: str = "hf",
    *,
    iterations: Iterations | None = None,
    watch: bool = False,
    **keywords: Any,
) -> Report | list[Report]:
    """`reloom.convert`, for a source that is stored."""
    conversion = Conversion.of(to, **keywords)
    if iterations is None and not watch:
        return conversion.run(src, dst)
    exports = {}
    for export in conversion.run_on_saves(src, dst, iterations, watch):
        if watch and export.refusal:
            warnings.warn(f"{export.save.name} will be tried again: {export.refusal}", stacklevel=2)
        exports[export.save.name] = export
    require_all_exported(exports.values())
    return [export.report for export in exports.values() if export.report]


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """All that was asked for, but for the two places."""

    layout: Layout
    options: Options
    dtype: DType | None
    drop: list[str]
    workers: int | None
    from_: str | None = None
    config: PathLike | None = None
    base: PathLike | None = None
    set: Mapping[str, Any] | None = None
    optimizer: bool = False
    check: bool = False
    dry_run: bool = False
    overwrite: bool = False
    resume: bool = False
    ray: str | None = None
    progress: Progress | None = None

    @classmethod
    def of(
        cls,
        to: str,
        *,
        dtype: object = None,
        drop: Iterable[str] = (),
        workers: int | None = None,
        **keywords: Any,
    ) -> "Conversion":
        layout = layout_named(to)
        plain = {entry.name for entry in fields(cls) if entry.default is not MISSING}
        return cls(
            layout=layout,
            options=options_for(
                layout, {name: value for name, value in keywords.items() if name not in plain}
            ),
            dtype=None if dtype is None else parse_float_dtype(dtype),
            drop=[drop] if isinstance(drop, str) else list(drop),
            workers=checked_workers(workers),
            **{name: value for name, value in keywords.items() if name in plain},
        )

    def run(self, src: PathLike | Location, dst: PathLike | Location) -> Report:
        destination = destination_at(dst)
        require_apart(destination, Location.of(src))
        open_it = partial(
            open_with_state if self.optimizer else open_source,
            src,
            from_=self.from_,
            config=self.config,
            base=self.base,
            set=self.set,
            drop=self.drop,
            download=not self.dry_run,
            unmerged=self.layout.adapter,
        )
        return self.write(open_it, destination, partial(_cluster, self.workers, self.ray))

    def write(
        self,
        open_it: Callable[[], Source],
        destination: Location,
        cluster: Callable[[], AbstractContextManager[Cluster | None]],
    ) -> Report:
        with refusing_to_write(destination):
            draft = draft_for(destination)
            # Before any download. Otherwise the journal or the stored report decides.
            if not (self.resume or draft.partial.is_dir()) and draft.is_occupied():
                require_replaceable(destination, self.overwrite)
        with noting_files():
            source = open_it()
            plan = plan_conversion(source, self.layout, self.options, self.dtype)
        require_apart(destination, source.path, source.files)
        choices = {
            "to": self.layout.name,
            "from": source.layout.name,
            "dtype": self.dtype,
            "check": self.check,
        } | ({"optimizer": True} if self.optimizer else {})
        options = vars(self.options) | choices | {"set": dict(self.set or {}), "drop": sorted(self.drop)}
        stamps = {str(file): file.stamp() for file in source.files}
        plan = plan.reporting(fingerprint=fingerprint(stamps, options))
        if self.dry_run:
            return plan.report
        with cluster() as machines:
            report = Publication(
                plan=plan,
                draft=draft,
                stamps=stamps,
                options=options,
                check=self.check,
                overwrite=self.overwrite,
                resume=self.resume,
                workers=machines or Threads(self.workers, [destination, *source.files]),
                progress=self.progress or (lambda step, done, total: None),
                can_resume=source.layout.name != LIVE,
            ).run()
        return plan.reworded(report)

    def run_on_saves(
        self, run: PathLike, dst: PathLike, iterations: Iterations | None, watch: bool
    ) -> Iterator[Export]:
        return export_saves(Location.of(run), destination_at(dst), iterations, watch, self._export)

    def _export(self, save: Location, folder: Location) -> Report:
        try:
            return replace(self, resume=True).run(save, folder)
        except ReloomError as refusal:
            if refusal.code != "cannot_resume" or not self.overwrite:
                raise
            return replace(self, resume=False).run(save.afresh(), folder.afresh())


def _cluster(count: int | None, ray: str | None) -> AbstractContextManager[Cluster | None]:
    if ray is None:
        return nullcontext()
    from reloom.workers.ray_cluster import connected

    return connected(ray, count or default_workers())
