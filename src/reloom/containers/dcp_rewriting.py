"""Tells that a distributed checkpoint is being written again. torch keeps the old `.metadata` until it is done.

The data files are then newer than the metadata, but so are those of most copies. Only a disk's own times tell
the two apart.
"""

import os
import pickletools
from contextlib import suppress

from reloom.containers.dcp import METADATA
from reloom.storage.location import Location

_PLACE = b"\x8c\x0dcheckpoint_id"
_TAIL_BYTES = 8192
_PATH_CLASSES = ("pathlib", "pathlib._local", "PosixPath")
_SLOWEST_COPY = 10e6  # bytes in a second
_SLACK_SECONDS = 8


def rewritten_file(folder: Location) -> str:
    """Gives the name of a data file that the metadata no longer describes, if there is one."""
    if not folder.is_local:
        return ""
    try:
        listed, changed = os.stat((folder / METADATA).path).st_mtime, os.stat(folder.path).st_mtime
        files = {
            entry.name: entry.stat() for entry in os.scandir(folder.path) if entry.name.endswith(".distcp")
        }
    except OSError:  # Reading the save says what is missing.
        return ""
    newer = {name: status for name, status in files.items() if status.st_mtime > listed}
    if not newer:
        return ""
    newest = max(newer, key=lambda name: newer[name].st_mtime)
    # A copy adds each file to the folder and fills it at once. Writing a file again leaves the folder's time alone.
    copying = _SLACK_SECONDS + sum(status.st_size for status in newer.values()) / _SLOWEST_COPY
    is_late = newer[newest].st_mtime > max(listed, changed) + copying
    return newest if is_late or _is_where_it_was_saved(folder) else ""


def _is_where_it_was_saved(folder: Location) -> bool:
    """torch pickles the folder's path last."""
    file, parts = folder / METADATA, list[str]()
    size = os.path.getsize(file.path)
    _, mark, tail = file.read(max(0, size - _TAIL_BYTES), min(size, _TAIL_BYTES)).rpartition(_PLACE)
    with suppress(ValueError):
        for _, value, _ in pickletools.genops(tail if mark else b"."):
            if value == "save_id":
                path = os.path.join("", *parts)
                return os.path.isabs(path) and os.path.realpath(path) == os.path.realpath(folder.path)
            parts += [value] if isinstance(value, str) and value not in _PATH_CLASSES else []
    return False
