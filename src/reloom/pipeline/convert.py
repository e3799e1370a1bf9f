"""`reloom.convert`: plan the whole output, then stream it."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from reloom.layouts.options import require_count
from reloom.layouts.registry import layout_named, options_for
from reloom.pipeline.destination import draft_for, require_apart, require_replaceable
from reloom.pipeline.executor import MAX_WORKERS, Progress, Workers, default_workers
from reloom.pipeline.planning import plan_conversion
from reloom.pipeline.publishing import Publication
from reloom.pipeline.report import Report
from reloom.pipeline.source import PathLike, open_source
from reloom.storage.location import Location, noting_files
from reloom.tensor.dtypes import parse_float_dtype


def convert(
    src: PathLike,
    dst: PathLike,
    to: str = "hf",
    *,
    from_: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    dtype: object = None,
    check: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
    **layout_options: Any,
) -> Report:
    """Converts the checkpoint at `src` into a new folder `dst`, or raises ReloomError and leaves none.

    Either may be an fsspec URL. The keywords are the flags of `reloom convert`, with those that each
    layout declares, such as `tp`. `progress` is called with a step's name, the bytes done and the bytes in all.
    """
    layout = layout_named(to)
    options = options_for(layout, layout_options)
    workers = default_workers() if workers is None else workers
    require_count("--workers", workers, MAX_WORKERS)
    wanted_dtype = None if dtype is None else parse_float_dtype(dtype)
    destination = Location.of(dst)
    require_apart(destination, Location.of(src))
    draft = draft_for(destination)
    if not draft.partial.is_dir() and draft.is_occupied():  # before any download; else the journal decides
        require_replaceable(destination, overwrite)

    drop = [drop] if isinstance(drop, str) else list(drop)
    with noting_files() as source_files:
        source = open_source(src, from_=from_, config=config, set=set, drop=drop, download=not dry_run)
        plan = plan_conversion(source, layout, options, wanted_dtype)
    require_apart(destination, source.path, source_files)
    if not dry_run:
        choices = {"to": layout.name, "from": source.layout.name, "dtype": wanted_dtype, "check": check}
        with _workers(workers, ray) as running:
            Publication(
                plan=plan,
                draft=draft,
                source_files=source_files,
                options=vars(options) | choices | {"set": dict(set or {}), "drop": sorted(drop)},
                check=check,
                overwrite=overwrite,
                resume=resume,
                workers=running,
                progress=progress or (lambda step, done, total: None),
            ).run()
    return plan.report


def _workers(count: int, ray: str | None) -> AbstractContextManager[Workers]:
    if ray is None:
        return nullcontext(count)
    from reloom.pipeline.cluster import connected

    return connected(ray, count)
