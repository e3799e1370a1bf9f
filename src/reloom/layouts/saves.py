"""The saves of a training run, and how to tell that one is finished."""

import re
from dataclasses import dataclass

from reloom.errors import ReloomError, StorageError
from reloom.storage.location import Location

_ZIP_END = b"PK\x05\x06"
_ZIP_END_BYTES = 22


@dataclass(frozen=True)
class Save:
    path: Location  # what to read to get this save
    unfinished: str = ""  # why it is not known to be complete
    files: tuple[str, ...] = ()  # globs from the run's folder; none if the save is a checkpoint by itself

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def number(self) -> int | None:
        return number_in(self.name)


def number_in(name: str) -> int | None:
    found = re.search(r"[0-9]{1,18}$", name)
    return int(found[0]) if found else None


def tracked_name(tracker: Location) -> str:
    """Gives what a tracker holds. It may be absent, or empty for a moment while it is rewritten."""
    try:
        return tracker.read_text().strip() if tracker.is_file() else ""
    except StorageError:
        raise
    except ReloomError:
        return ""


def ahead_of(tracker: Location, newest: str, name: str) -> str:
    """Frameworks move their tracker on to a save only once every rank has finished it."""
    reached, number = number_in(newest), number_in(name)
    is_ahead = reached is not None and number is not None and number > reached
    return f"{tracker.name} has not reached it" if is_ahead else ""


def unfinished_torch_file(files: list[Location]) -> str:
    """torch.save writes the end of a zip last."""
    for file in files:
        if not file.is_file():
            return f"{file.parent.name}/{file.name} is missing"
        size = file.size()
        if size < _ZIP_END_BYTES or (
            file.head(2) == b"PK" and file.read(size - _ZIP_END_BYTES, 4) != _ZIP_END
        ):
            return f"{file.parent.name}/{file.name} is cut short"
    return ""
