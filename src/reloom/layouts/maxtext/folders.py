"""Finds a save among RUN/checkpoints/N/items, and tells whether it is finished."""

import re
from collections.abc import Mapping
from typing import Any

from reloom.containers.orbax import TREE
from reloom.containers.text import json_bytes, read_json
from reloom.errors import ReloomError, StorageError
from reloom.layouts.saves import Save
from reloom.storage.location import Location
from reloom.tensor.output import OutputFile
from reloom.tensor.stored import MAX_RANK

SAVES, ITEMS, RECORD, COMMIT = "checkpoints", "items", "_CHECKPOINT_METADATA", "commit_success.txt"

_NUMBER = re.compile(r"[0-9]{1,18}")
_TEMPORARY = ".orbax-checkpoint-tmp"
_FILES = (RECORD, COMMIT, *(ITEMS + "/*" * depth for depth in range(1, MAX_RANK + 3)))


def _has_tree(folder: Location) -> bool:
    return (folder / TREE).is_file()


def _save_named(path: Location) -> Location | None:
    if _has_tree(path / ITEMS):
        return path
    return (path.parent if path.name == ITEMS else path) if _has_tree(path) else None


def recognise(path: Location) -> Location | None:
    if save := _save_named(path):
        return save.parent if _NUMBER.fullmatch(save.name) else save
    return next((save.path.parent for save in saves(path)), None)


def saves(run: Location) -> list[Save]:
    names = run.names()
    if SAVES in names and (found := _saves_in(run / SAVES)):
        return [Save(save.path, save.unfinished) for save in found]
    return _saves_in(run)


def _saves_in(folder: Location) -> list[Save]:
    return [
        Save(folder / name, _unfinished(folder / name), tuple(f"{name}/{glob}" for glob in _FILES))
        for name in folder.names()
        if _NUMBER.fullmatch(name) and (RECORD in (folder / name).names() or _has_tree(folder / name / ITEMS))
    ]


def _unfinished(save: Location) -> str:
    """On a disk, Orbax renames a finished save. In a bucket it cannot, and marks it instead."""
    names = save.names()
    if _TEMPORARY in save.name or any(_TEMPORARY in name for name in names):
        return "it has the temporary name that Orbax writes under"
    if TREE not in names and not _has_tree(save / ITEMS):
        return f"it has no {ITEMS}/{TREE}"
    if COMMIT in names:
        return ""
    try:
        is_open = record_of(save).get("commit_timestamp_nsecs", 0) is None
    except StorageError:
        raise
    except ReloomError:  # Orbax rewrites the record as it commits.
        is_open = True
    return f"it has no {COMMIT}" if is_open or str(save).startswith("gs://") else ""


def record_of(save: Location) -> dict[str, Any]:
    return read_json(save / RECORD) if (save / RECORD).is_file() else {}


def save_at(path: Location) -> Location:
    """Of a run, it gives the newest save that is finished, which MaxText would resume from."""
    named = _save_named(path)
    found = [Save(named, _unfinished(named))] if named else saves(path)
    if not found:
        raise ReloomError(f"{path} holds no save of Orbax.", code="not_a_checkpoint")
    newest = max(found, key=lambda save: (not save.unfinished, save.number or 0))
    if newest.unfinished:
        raise ReloomError(f"{newest.path} is not complete: {newest.unfinished}.", code="unfinished_save")
    if (newest.path / COMMIT).is_file():
        (newest.path / COMMIT).size()  # It is now one of the source's files, and so must stay as it is.
    return newest.path


def tree_folder(save: Location) -> Location:
    return save / ITEMS if _has_tree(save / ITEMS) else save


def marker_files(number: int, custom: Mapping[str, Any]) -> list[OutputFile]:
    handler = "orbax.checkpoint.experimental.v1._src.handlers.pytree_handler.PyTreeHandler"
    record = {"item_handlers": {ITEMS: handler}, "metrics": {}, "performance_metrics": {}}
    record |= {"custom_metadata": dict(custom)}
    times = {"init_timestamp_nsecs": 0, "commit_timestamp_nsecs": 0}  # The same source gives the same bytes.
    return [
        OutputFile(f"{number}/{RECORD}", [json_bytes(record | times)], makes_loadable=True),
        *(
            OutputFile(f"{folder}/{COMMIT}", [b"Written by reloom.\n"], makes_loadable=True)
            for folder in (f"{number}/{ITEMS}", str(number))
        ),
    ]


def load_argument(place: str, details: Mapping[str, Any]) -> str:
    flag = "load_full_state_path" if "step" in details else "load_parameters_path"
    return f"{flag}={place.rstrip('/')}/{details['save']}/{ITEMS}"
