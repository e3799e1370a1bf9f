"""Builds the output in a hidden sibling folder and renames it into place."""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from reloom.errors import ReloomError, StorageError
from reloom.publish.base import PARTIAL, Draft
from reloom.publish.jobs import Blocks, Job, Writer, plan_jobs
from reloom.publish.journal import Done, Journal
from reloom.storage.location import Location
from reloom.tensor.output import OutputFile


class LocalDraft(Draft):
    journal_seconds = 0.5

    def __init__(self, destination: Location) -> None:
        self._target = Path(os.path.realpath(destination.path))  # a link to another disk stays one
        if os.path.ismount(self._target):
            raise ReloomError(f"{destination} is a mount point, and cannot be replaced. Name a folder in it.")
        self._home = self._target.with_name(f".{self._target.name}{PARTIAL}")
        self._journal, self._replaced = self._home / "journal", self._home / "replaced"
        super().__init__(destination, Location(str(self._home)))

    @property
    def _folder(self) -> Path:
        return self._home / self.journal.run  # out of the reach of an earlier run's stray workers

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self._home.mkdir(parents=True, exist_ok=True)
        path = self._home / "lock"
        with open(path, "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_mine = os.path.samestat(os.fstat(lock.fileno()), path.stat())  # its last holder removes it
            except (BlockingIOError, FileNotFoundError):
                is_mine = False
            if not is_mine:
                raise self.in_use()
            try:
                if self._journal.exists():
                    self.journal = Journal.parse(self._journal.read_bytes().splitlines())
                self._restore()
                yield
            finally:
                self._restore()
                if not self._journal.exists():
                    self.discard()
                    path.unlink()
                    lock.close()  # NFS keeps an open file's folder from being removed
                    with suppress(OSError):  # it holds the next run's lock
                        self._home.rmdir()

    def _restore(self) -> None:
        """Undoes the first of the two renames that publish, if the second did not follow."""
        if self._replaced.exists() and self._folder.exists() and not self.is_occupied():
            self._replaced.rename(self._target)

    def is_occupied(self) -> bool:
        return self._target.exists()

    def has_taken_over(self) -> bool:
        return self.is_published()

    def is_published(self) -> bool:
        return self.journal.publishing and not self._folder.exists() and self.is_occupied()

    def cut(self, files: Sequence[OutputFile]) -> list[Job]:
        return plan_jobs(files)

    def begin(self, journal: Journal, *, replacing: bool, checking: bool) -> None:
        self.journal = journal  # `prepare` stores it

    def prepare(self, sizes: Mapping[str, int], jobs: Sequence[Job], last: Collection[str]) -> None:
        intact = {name for name, size in sizes.items() if self._has(name, size)}
        done = self.journal.jobs
        self.journal.jobs = {j.number: done[j.number] for j in jobs if j.number in done and j.file in intact}
        self.journal.publishing = False
        self._require_room(sum(job.size for job in jobs if job.number not in self.journal.jobs))
        # Stored before any file is made again, and without the torn entry that it may have ended in.
        rewritten = self._journal.with_suffix(".new")
        _write_durably(rewritten, "wb", self.journal.whole())
        rewritten.replace(self._journal)
        _sync(self._home)
        for name in sizes.keys() - intact - set(last):
            self.prepare_last(name, sizes[name])

    def _has(self, name: str, size: int) -> bool:
        return (self._folder / name).is_file() and (self._folder / name).stat().st_size == size

    def _require_room(self, needed: int) -> None:
        disk = shutil.disk_usage(self._home)
        # Jobs that were written and not recorded have their room already.
        written = sum(file.stat().st_blocks * 512 for file in self._folder.rglob("*") if file.is_file())
        needed = min(needed, max(0, self.journal.identity["bytes"] - written))
        if disk.total and disk.free < needed:  # some network file systems state no size
            raise StorageError(
                f"{self.destination} needs {needed:,} more bytes, and its disk has {disk.free:,} free."
            )

    def prepare_last(self, name: str, size: int) -> None:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(self._folder / name, "ab") as file:
            file.truncate(size)

    def writer(self, job: Job, on_cluster: bool) -> Writer:
        return partial(_write_range, os.path.join(self._folder, job.file), job.offset, on_cluster)

    def record_jobs(self, done: Mapping[int, Done], files: Collection[str]) -> None:
        for name in files:
            _sync(self._folder / name)
        super().record_jobs(done, files)

    def _append(self, entry: bytes) -> None:
        _write_durably(self._journal, "ab", entry)

    def assemble(self) -> Location:
        return Location(str(self._folder))

    def publish(self, replacing: bool) -> None:
        for folder, _, _ in os.walk(self._folder):
            _sync(Path(folder))
        _sync(self._home)
        self.record(publishing=True)
        if replacing and self.is_occupied():
            self._target.rename(self._replaced)
        self._folder.rename(self._target)
        _sync(self._target.parent)

    def discard(self) -> None:
        self._restore()
        if self.is_published():  # this may take long, and until it ends --resume must know what is left to do
            shutil.rmtree(self._replaced, ignore_errors=True)
        self._journal.unlink(missing_ok=True)
        self._journal.with_suffix(".new").unlink(missing_ok=True)
        for folder in filter(Path.is_dir, list(self._home.iterdir())):
            shutil.rmtree(folder, ignore_errors=True)
        self.journal = Journal()


def _write_range(path: str, offset: int, on_cluster: bool, blocks: Blocks) -> str:
    if on_cluster and not os.path.exists(path):
        raise StorageError(f"A Ray worker cannot see {path}. Every node needs SRC and DST at the same paths.")
    with open(path, "r+b") as file:
        file.seek(offset)
        for block in blocks():
            file.write(block)
        if on_cluster:  # the driver cannot flush another machine's cache
            file.flush()
            os.fsync(file.fileno())
    return ""


def _write_durably(path: Path, mode: str, content: bytes) -> None:
    with open(path, mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
