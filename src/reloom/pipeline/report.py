"""The account of a conversion, which is returned to the caller and stored as reloom.json."""

import shlex
from dataclasses import dataclass, fields
from typing import Any

from reloom.containers.text import read_json
from reloom.errors import ReloomError
from reloom.storage.location import Location

REPORT_FILE = "reloom.json"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Report:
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

    def __repr__(self) -> str:
        return f"<Report {self.source_layout} to {self.layout}: {len(self.origins)} tensors>"

    @property
    def load_command(self) -> str:
        """`load_flags`, safe to paste in a shell."""
        return shlex.join(self.load_flags)

    def as_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | {
            entry.name: getattr(self, entry.name) for entry in fields(self)
        }


def saved_config(root: Location) -> dict[str, Any]:
    """The settings in a checkpoint's reloom.json, if it has one."""
    file = root / REPORT_FILE
    if not file.is_file():
        return {}
    match read_json(file):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise ReloomError(f"{file} has format version {version}, which needs a newer reloom.")
        case {"format_version": int(), "config": dict(config)}:
            return config
    raise ReloomError(f"{file} is not a report that reloom wrote. The checkpoint can be read without it.")
