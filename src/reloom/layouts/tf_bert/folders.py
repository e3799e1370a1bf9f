"""Finds the checkpoint that a path stands for: a folder, a prefix, or any file of the prefix."""

import glob
import re

from reloom.containers.tf_messages import parse_text
from reloom.containers.tf_table import is_table
from reloom.errors import ReloomError, some
from reloom.layouts.bert_config import CONFIG
from reloom.layouts.saves import Save
from reloom.storage.location import Location

TRACKER = "checkpoint"
FILES = (TRACKER, CONFIG)

_FILE = re.compile(r"(?P<prefix>.+)\.(index|meta|(?P<data>data-[0-9]{5}-of-[0-9]{5}))", re.DOTALL)
_MAX_TRACKER_BYTES = 1_000_000


def recognise(path: Location) -> Location | None:
    path = _folder_or_prefix(path)
    if path.is_dir():
        return path if _prefixes(path) else None
    return path.parent if path.name in _prefixes(path.parent, path.name) else None


def _folder_or_prefix(path: Location) -> Location:
    if not path.is_file():
        return path
    if found := _FILE.fullmatch(path.name):
        return path.parent / found["prefix"]
    return path.parent if path.name in (TRACKER, CONFIG) else path


def _prefixes(folder: Location, start: str = "") -> list[str]:
    """Other programs write `.index` files too, so a name alone does not count. macOS writes `._` files."""
    names = [name for name in folder.names() if name.startswith(start) and not name.startswith("._")]
    files = [(found, folder / found[0]) for found in map(_FILE.fullmatch, names) if found]
    return sorted({f["prefix"] for f, file in files if f["data"] or (file.is_file() and is_table(file))})


def prefix_at(path: Location) -> Location:
    path = _folder_or_prefix(path)
    if not path.is_dir():
        return path
    present, tracker = _prefixes(path), path / TRACKER
    if tracker.is_file():
        newest = _newest(tracker)
        if newest not in present:
            raise ReloomError(
                f"{tracker} names {newest[:80]!r}, which is missing. Name the prefix to read: {some(present)}."
            )
        return path / newest
    if len(present) != 1:
        raise ReloomError(f"{path} has no {TRACKER} file. Name the prefix to read: {some(present)}.")
    return path / present[0]


def _newest(tracker: Location) -> str:
    text = tracker.read_all(_MAX_TRACKER_BYTES).decode("utf-8-sig", errors="replace")
    # Only the last part counts: the rest is where the run was, before it was moved.
    return re.split(r"[/\\]", parse_text("CheckpointState", text, tracker).model_checkpoint_path)[-1]


def saves(run: Location) -> list[Save]:
    """TensorFlow writes a save's index last."""
    return [
        Save(
            run / prefix,
            "" if (run / f"{prefix}.index").is_file() else "it has no .index",
            tuple(glob.escape(prefix) + ending for ending in (".index", ".meta", ".data-[0-9]*-of-[0-9]*")),
        )
        for prefix in _prefixes(run)
    ]
