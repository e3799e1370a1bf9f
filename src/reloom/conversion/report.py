"""The account of a conversion, which is returned to the caller and stored as reloom.json."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from reloom.model.privacy import without_private
from reloom.opening.stored_report import FORMAT_VERSION
from reloom.storage.urls import without_credentials

_FOLDERS = re.compile(r"(?:(?<=file://)|(?<![^\s'\"(=]))(?:[A-Za-z]:)?/(?:[^\s/]+/)+")


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a conversion read, changed and wrote. Its attributes are the keys of `reloom.json`.

    `load_command` gives `load_flags` as one line for a shell, and `checked` says whether the output was read back.
    """

    source: str
    source_layout: str
    layout: str
    details: dict[str, Any]  # of the output: its sharding, the kind of names, and so on
    parameters: int
    files: dict[str, int]  # name to size, reloom.json aside
    changes: list[str]  # how values were changed; empty if every byte was kept
    warnings: list[str]
    dropped: dict[str, str]  # name to reason
    load_flags: list[str]  # the arguments with which the target framework loads the output
    config: dict[str, Any]  # in Hugging Face's keys, with those that the target cannot store
    origins: dict[str, list[str]]  # each written tensor, to the source tensors that it was made from
    tensors: int = 0  # of the model; a layout may store many under one name
    iteration: str | None = None  # the name of the run's save that was read
    # These are the source's other files, each with the reason.
    left_behind: dict[str, str] = field(default_factory=dict)
    carried: list[str] = field(default_factory=list)  # the files that travelled beside the weights
    accepted: list[str] = field(default_factory=list)  # the differences that `--accept` let pass
    adapters: list[str] = field(default_factory=list)  # the marks of those that are merged into it
    sources: list[dict[str, Any]] = field(default_factory=list)  # of a model that was made anew
    steps: list[dict[str, Any]] = field(default_factory=list)  # that made it, each with its options
    fingerprint: str = ""  # of the source's files and the options
    checked: bool = field(default=False, compare=False)  # this call read the output back
    was_finished: bool = field(default=False, compare=False)  # this call had nothing left to write

    def __repr__(self) -> str:
        return f"<Report {self.source_layout} to {self.layout}: {self.tensors or len(self.origins)} tensors>"

    @property
    def load_command(self) -> str:
        """It is safe to paste in a shell."""
        return shlex.join(self.load_flags)

    def as_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | {
            entry.name: getattr(self, entry.name) for entry in fields(self) if entry.compare
        }

    def as_stored(self, source: str, folders: Sequence[str]) -> dict[str, Any]:
        """The folder may be uploaded, so this names the source as `source`, and has no path of this machine."""

        def relative(text: str) -> str:
            for folder in sorted(folders, key=len, reverse=True):
                text = text.replace(f"{folder}/", "") if folder.strip("/") else text
            return _FOLDERS.sub("", without_credentials(text))

        return self.as_dict() | {
            "source": relative(source),
            "sources": [each | {"source": relative(each["source"])} for each in self.sources],
            "warnings": list(map(relative, self.warnings)),
            "changes": list(map(relative, self.changes)),
            "dropped": {name: relative(reason) for name, reason in self.dropped.items()},
            **without_private(
                {"load_flags": self.load_flags, "config": self.config, "details": self.details}
            ),
        }
