"""Opens a checkpoint of any layout."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from reloom.families.settings import Settings
from reloom.layouts.base import Layout
from reloom.layouts.registry import LAYOUTS, layout_named
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.pipeline.companions import companions_in
from reloom.pipeline.hub import locate
from reloom.pipeline.lookalikes import blaming_lfs_pointers, is_lfs_pointer, not_a_checkpoint, refuse_adapter
from reloom.pipeline.report import saved_config
from reloom.storage.local import keeping_files_open
from reloom.storage.location import Location

PathLike: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    layout: Layout
    path: Location
    root: Location  # the checkpoint's top folder
    model: Model
    ledger: Ledger


def open(
    path: PathLike,
    *,
    from_: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
) -> Model:
    """The model in a checkpoint of any layout. No tensor is read until its values are asked for."""
    return open_source(path, from_=from_, config=config, set=set, drop=drop).model


def open_source(
    path: PathLike | Location,
    *,
    from_: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    spare_drop: Iterable[str] = (),
    by_name: bool = False,
    download: bool = True,
) -> Source:
    location = locate(path, download=download)
    refuse_adapter(location)
    with blaming_lfs_pointers(location):
        layout, root = detect(location, from_)
    companions = companions_in(root)
    given: Mapping[str, Any] = {}
    if config is not None:
        named = locate(config, weights=False)
        given = layout.read_config(named / "config.json" if named.is_dir() else named)
        companions = companions_in(named) | companions
    ledger = Ledger(drop_globs=(drop,) if isinstance(drop, str) else tuple(drop))
    ledger.spare_globs, ledger.by_name = tuple(spare_drop), by_name
    with keeping_files_open(), blaming_lfs_pointers(location):
        model = layout.read(location, Settings(set or {}, given, saved_config(root)), ledger)
    ledger.close()
    for folder in model.companion_folders:
        companions = companions_in(folder) | companions
    for name in filter(lambda name: is_lfs_pointer(companions[name]), companions):
        ledger.warnings.append(
            f"{name} is only a Git LFS pointer, and is carried as one. `git lfs pull` fetches it."
        )
    return Source(layout, location, root, replace(model, companions=companions), ledger)


def detect(path: Location, layout_name: str | None = None) -> tuple[Layout, Location]:
    """The layout of the checkpoint at `path`, from its content, and its top folder."""
    if layout_name is not None:
        layout = layout_named(layout_name)
        if root := layout.recognise(path):
            return layout, root
        if path.is_file():  # a bare file may bear no mark of its layout
            return layout, path.parent
    else:
        for layout in LAYOUTS.values():
            if root := layout.recognise(path):
                return layout, root
    raise not_a_checkpoint(path, layout_name or "any layout that reloom reads")
