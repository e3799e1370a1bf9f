"""Opens a checkpoint of any layout."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from reloom.families.name_checks import AdapterFound
from reloom.layouts.base import Layout, Unmerged
from reloom.layouts.hf.folders import TRAINER_SAVE
from reloom.layouts.peft import PEFT
from reloom.layouts.registry import LAYOUTS, layout_named
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.opening.bases import Opening, save_in_place_of_file
from reloom.opening.bases import PathLike as PathLike
from reloom.opening.companions import left_behind
from reloom.opening.hub import is_hub_id, locate
from reloom.opening.lookalikes import blaming_lfs_pointers, is_lfs_pointer, not_a_checkpoint
from reloom.storage.location import FileSystem, Location, noting_files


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
    is_adapter: bool = False
    base: PathLike | None = None  # that was opened for it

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
    unmerged: Unmerged | None = None,
) -> Source:
    """A caller that gives its own `ledger` closes it itself. With `unmerged`, the source must be an adapter."""
    location = locate(path, download=download)
    account = ledger or Ledger()
    account.drop_globs = (drop,) if isinstance(drop, str) else tuple(drop)
    account.spare_globs, account.by_name = tuple(spare_drop), by_name
    with noting_files() as files:
        with blaming_lfs_pointers(location):
            layout, root = detect(location, from_)
            if layout is PEFT and from_ is None:
                layout, root = save_in_place_of_file(location, root)
        opening = Opening(
            layout, location, root, account, config, set or {}, base, download, unmerged, open_source
        )
        model = None
        with suppress(*() if is_base else (AdapterFound,)):
            model = opening.model()
        model = model or opening.adapter()
    if ledger is None:
        account.close()
    for name in filter(lambda name: is_lfs_pointer(model.companions[name]), model.companions):
        account.warnings.append(
            f"{name} is only a Git LFS pointer, and is carried as one. `git lfs pull` fetches it."
        )
    source = Source(
        layout, location, root, model, account, _name(path, location, root), files, tuple(opening.folders)
    )
    if under := opening.under:
        folders = (*opening.folders, under.root, *under.other_folders)
        source = replace(source, files={**files, **under.files}, other_folders=folders, base=opening.base)
    return replace(source, is_adapter=opening.is_adapter)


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
