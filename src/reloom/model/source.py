"""Where a model was read from, and what must hold of those files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from reloom.storage.location import FileSystem, Location
from reloom.tensor.checks import Check

PathLike: TypeAlias = str | os.PathLike[str]

LIVE = "live"  # A report names this layout for a model in memory.


@dataclass(frozen=True, kw_only=True)
class Source:
    layout: str = LIVE
    path: Location = field(default_factory=lambda: Location("/"))
    root: Location = field(default_factory=lambda: Location("/"))  # the checkpoint's top folder
    name: str = ""  # as an output may record it: a Hub id, a URL, or the last parts of a local path
    iteration: str | None = None  # the name of the save, if the checkpoint is one of a run's
    files: Mapping[Location, bool] = field(default_factory=dict)  # from `noting_files`
    other_folders: Sequence[Location] = ()  # that settings or companions came from
    options: Mapping[str, Any] = field(default_factory=dict)  # of reading, which decide the model
    checks: Sequence[Check] = ()  # Every conversion runs these.
    thorough_checks: Sequence[Check] = ()  # `--check` and `diff` run these too.
    is_adapter: bool = False
    adapters: Sequence[str] = ()  # the marks of those that were ever merged into it
    base: PathLike | None = None  # that was opened for it
    # Of a model that `merge`, `edit` or `extract` made, these are its record in reloom.json.
    made_from: Sequence[Mapping[str, Any]] = ()
    steps: Sequence[Mapping[str, Any]] = ()
    solution: str = ""  # It is a digest of values that another machine may compute a little otherwise.

    def require_unchanged(self) -> None:
        """Call this after reading values: a file may have been rewritten while it was open."""
        paths: dict[int, tuple[FileSystem, list[str]]] = {}
        for file in (file for file, read_later in self.files.items() if read_later):
            paths.setdefault(id(file.files), (file.files, []))[1].append(file.path)
        for files, listed in paths.values():
            files.require_unchanged(listed)
