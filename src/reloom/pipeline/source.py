"""Opens a checkpoint of any layout."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from reloom.errors import ReloomError
from reloom.families.settings import Settings
from reloom.layouts.base import Layout
from reloom.layouts.hf.folders import TRAINER_SAVE
from reloom.layouts.peft import PEFT
from reloom.layouts.peft.merging import merge
from reloom.layouts.peft.reading import read_adapter
from reloom.layouts.registry import LAYOUTS, layout_named
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.pipeline.adapters import base_of, with_adapters_files
from reloom.pipeline.companions import companions_in, left_behind
from reloom.pipeline.hub import is_hub_id, locate
from reloom.pipeline.lookalikes import blaming_lfs_pointers, is_lfs_pointer, not_a_checkpoint
from reloom.pipeline.report import saved_config
from reloom.pipeline.tokens import highest_token_id
from reloom.storage.local import keeping_files_open
from reloom.storage.location import FileSystem, Location, noting_files
from reloom.tensor.lazy import Tensor

PathLike: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    layout: Layout
    path: Location
    root: Location  # the checkpoint's top folder
    model: Model
    ledger: Ledger
    name: str  # as an output may record it: a Hub id, a URL, or the last parts of a local path
    files: Mapping[Location, bool]  # from `noting_files`
    other_folders: tuple[Location, ...] = ()  # that settings or companions came from

    @property
    def iteration(self) -> str | None:
        """The name of the save, if the checkpoint is one of a run's."""
        if TRAINER_SAVE.fullmatch(self.root.name):
            return self.root.name
        return self.ledger.facts.get("iteration") or self.ledger.facts.get("checkpoint")

    def left_behind(self) -> dict[str, str]:
        return left_behind(self.root, self.files, self.model.companions)

    def require_unchanged(self) -> None:
        """Call this after reading values: a file may have been rewritten while it was open."""
        paths: dict[int, tuple[FileSystem, list[str]]] = {}
        for file in (file for file, read_later in self.files.items() if read_later):
            paths.setdefault(id(file.files), (file.files, []))[1].append(file.path)
        for files, listed in paths.values():
            files.require_unchanged(listed)


def open(
    path: PathLike,
    *,
    from_: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    base: PathLike | None = None,
) -> Model:
    """The model in a checkpoint of any layout. No tensor is read until its values are asked for."""
    return open_source(path, from_=from_, config=config, set=set, drop=drop, base=base).model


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
    ledger: Ledger | None = None,
    base: PathLike | None = None,
    is_base: bool = False,
) -> Source:
    """A caller that gives its own `ledger` closes it itself."""
    location = locate(path, download=download)
    account = ledger or Ledger()
    account.drop_globs = (drop,) if isinstance(drop, str) else tuple(drop)
    account.spare_globs, account.by_name = tuple(spare_drop), by_name
    with noting_files() as files:
        with blaming_lfs_pointers(location):
            layout, root = detect(location, from_)
        if layout is PEFT and not is_base:
            with blaming_lfs_pointers(location):
                adapter = read_adapter(location, root, account)
            under = open_source(
                base_of(adapter, root, account) if base is None else base,
                config=config,
                set=set,
                drop=account.drop_globs,
                spare_drop=spare_drop,
                download=download,
                ledger=account,
                is_base=True,
            )
            account.require_empty()
            account.changes.append(
                f"{len(adapter.updates):,} {adapter.config.method} updates merged into {under.name}"
            )
            model = with_adapters_files(merge(adapter, under.model, account), under.model, root)
            if ledger is None:
                account.close()
            name, folders = _name(path, location, root), (under.root, *under.other_folders)
            return Source(layout, location, root, model, account, name, {**files, **under.files}, folders)
        if base is not None:
            raise ReloomError(f"--base is for an adapter, and {location} is a whole model.", code="usage")
        given: Mapping[str, Any] = {}
        others = []
        if config is not None:
            others.append(named := locate(config, weights=False))
            given = layout.read_config(named / "config.json" if named.is_dir() else named)
        companions: dict[str, Tensor] = {}
        for folder in (*layout.companion_folders(location), *others, root):  # the last wins
            companions |= companions_in(folder)
        with keeping_files_open(), blaming_lfs_pointers(location):
            settings = Settings(set or {}, given, saved_config(root), partial(highest_token_id, companions))
            model = layout.read(location, settings, account)
        for folder in model.companion_folders:
            companions = companions_in(folder) | companions
    if ledger is None:
        account.close()
    for name in filter(lambda name: is_lfs_pointer(companions[name]), companions):
        account.warnings.append(
            f"{name} is only a Git LFS pointer, and is carried as one. `git lfs pull` fetches it."
        )
    model = replace(model, companions=companions)
    return Source(layout, location, root, model, account, _name(path, location, root), files, tuple(others))


def _name(given: PathLike | Location, path: Location, root: Location) -> str:
    if is_hub_id(given):
        return str(given)
    return path.path.removeprefix(root.parent.path).lstrip("/") if path.is_local else str(path)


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
