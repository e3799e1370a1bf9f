"""Reads the reloom.json of an earlier output."""

from typing import Any

from reloom.containers.text import read_json
from reloom.errors import ReloomError, StorageError
from reloom.storage.location import Location

REPORT_FILE = "reloom.json"
FORMAT_VERSION = 1


def stored_report(folder: Location) -> dict[str, Any]:
    """It is empty if there is none, or the file is not reloom's."""
    try:
        match read_json(folder / REPORT_FILE) if (folder / REPORT_FILE).is_file() else None:
            case {"format_version": int(), "layout": str(), "files": dict()} as report:
                return dict(report or {})
    except StorageError:
        raise
    except ReloomError:
        pass
    return {}


def merged_adapters(folder: Location) -> list[str]:
    marks = stored_report(folder).get("adapters")
    return [mark for mark in marks if isinstance(mark, str)] if isinstance(marks, list) else []


def saved_config(root: Location) -> dict[str, Any]:
    file = root / REPORT_FILE
    if not file.is_file():
        return {}
    match read_json(file):
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise ReloomError(f"{file} has format version {version}, which needs a newer reloom.")
        case {"format_version": int(), "config": dict(config)}:
            return config
    raise ReloomError(f"{file} is not a report that reloom wrote. The checkpoint can be read without it.")
