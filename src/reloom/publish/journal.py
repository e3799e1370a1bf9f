"""What a conversion has done so far, as JSON entries that are only ever added to."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from reloom.publish.jobs import Sums


class Done(NamedTuple):
    receipt: str  # from the storage, for a part of an upload
    sums: Sums


@dataclass
class Journal:
    identity: dict[str, Any] = field(default_factory=dict)  # of the conversion; empty if none has begun
    run: str = field(default_factory=lambda: os.urandom(8).hex())
    files: list[str] = field(default_factory=list)  # in the order in which they must appear
    jobs: dict[int, Done] = field(default_factory=dict)
    uploads: dict[str, str] = field(default_factory=dict)  # file to the id of its multipart upload
    staged: bool = True  # written elsewhere first, and not straight to the destination's names
    publishing: bool = False  # the new output is whole, and the old one may be going
    cleared: bool = (
        False  # the old checkpoint is gone, and the new one's names in the destination are its own
    )
    doomed: dict[str, str] = field(default_factory=dict)  # the old checkpoint's files, each with its stamp
    # By these the new files are known once they are moved.
    stamps: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, entries: Iterable[bytes]) -> "Journal":
        """Reads the entries before the first that is torn. Forgetting work is always safe."""
        journal = cls()
        for entry in entries:
            try:
                changes = json.loads(entry)
                jobs = {
                    int(number): Done(receipt, {int(payload): spans for payload, spans in sums.items()})
                    for number, (receipt, sums) in changes.pop("jobs", {}).items()
                }
            except (ValueError, TypeError, AttributeError):
                break
            journal.update(changes | {"jobs": jobs})
        return journal

    def update(self, changes: dict[str, Any]) -> None:
        for name, value in changes.items():
            if name in ("jobs", "uploads"):
                getattr(self, name).update(value)
            else:
                setattr(self, name, value)

    def whole(self) -> bytes:
        return entry_of(asdict(self))


def entry_of(changes: dict[str, Any]) -> bytes:
    return json.dumps(changes, separators=(",", ":")).encode() + b"\n"
