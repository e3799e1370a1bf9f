"""What each kind of storage must do, so that a crash at any point loses nothing and shows nothing partial."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from reloom.errors import ReloomError
from reloom.publish.jobs import Job, Writer
from reloom.publish.journal import Done, Journal, entry_of
from reloom.storage.location import Location
from reloom.tensor.output import OutputFile

PARTIAL = ".reloom-partial"


class Draft(ABC):
    journal_seconds: float  # finished jobs are recorded together, this often
    fills_the_cache = False  # Then what a job writes stays in memory until `let_go` or `record_jobs`.

    def __init__(self, destination: Location, partial: Location) -> None:
        self.destination = destination
        self.partial = partial  # holds the lock, the journal and whatever is staged
        self.journal = Journal()

    def in_use(self, remedy: str = "") -> ReloomError:
        return ReloomError(f"Another conversion is writing {self.destination} now.{remedy}", code="in_use")

    def record(self, **changes: Any) -> None:
        self._append(entry_of(changes))
        self.journal.update(changes)

    def let_go(self, job: Job) -> bool:
        """Takes a finished job's bytes out of the page cache, and tells whether they went."""
        return False

    def record_jobs(self, done: Mapping[int, Done], files: Collection[str]) -> None:
        """Records the jobs once their bytes, which lie in `files`, would survive a power cut."""
        self.record(jobs=done)

    @abstractmethod
    def _append(self, entry: bytes) -> None: ...

    @abstractmethod
    def claimed(self) -> AbstractContextManager[None]:
        """Keeps other runs out, and reads `journal`. Afterwards, `partial` is gone unless it has a journal."""

    @abstractmethod
    def is_occupied(self) -> bool:
        """Tells whether anything is at the destination."""

    def is_published(self) -> bool:
        """Tells whether only `discard` remains to be done. If in doubt False, and every step is gone through again."""
        return False

    @abstractmethod
    def cut(self, files: Sequence[OutputFile]) -> list[Job]:
        """Gives jobs of the sizes that this storage takes."""

    @abstractmethod
    def begin(self, journal: Journal, *, replacing: bool, checking: bool) -> None:
        """Stores a new journal."""

    @abstractmethod
    def prepare(self, sizes: Mapping[str, int], jobs: Sequence[Job], last: Collection[str]) -> None:
        """Makes room for the files but for the `last`, and forgets finished jobs whose bytes have gone."""

    def prepare_last(self, name: str, size: int) -> None:  # noqa: B027
        """Makes room for a file that must not be seen before the others are whole."""

    @abstractmethod
    def writer(self, job: Job, on_cluster: bool) -> Writer: ...

    @abstractmethod
    def assemble(self) -> Location:
        """Call this after the last job. Gives a folder that holds the whole output, if it is staged."""

    @abstractmethod
    def publish(self, survey: Callable[[], dict[str, str]]) -> None:
        """`survey` gives the files to remove first, in order. Nothing else in the destination is touched."""

    @abstractmethod
    def discard(self) -> None:
        """Removes the journal and all unpublished work."""
