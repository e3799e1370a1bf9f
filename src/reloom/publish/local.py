"""Builds the output in a hidden sibling folder, and renames it, or each of its files, into place."""

import errno
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from reloom.errors import ReloomError, StorageError
from reloom.publish.base import PARTIAL, Draft
from reloom.publish.jobs import Blocks, Job, Writer, plan_jobs
from reloom.publish.journal import Done, Journal
from reloom.storage.local import LocalFiles
from reloom.storage.location import ByteSource, Location
from reloom.storage.page_cache import evict, write_out
from reloom.tensor.output import OutputFile

_SMALL_OUTPUT_BYTES = 128 << 20  # It may stay in the page cache.

# What a file system answers that cannot flush a folder. Windows does not even open one.
_NO_FOLDER_SYNC = {
    errno.EINVAL,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.ENOSYS,
    errno.EBADF,
    errno.EACCES,
    errno.EPERM,
}


class LocalDraft(Draft):
    journal_seconds = 0.5
    fills_the_cache = True

    def __init__(self, destination: Location) -> None:
        self._target = Path(os.path.realpath(destination.path))  # a link to another disk stays one
        if os.path.ismount(self._target):
            raise ReloomError(
                f"{destination} is a mount point, and cannot be replaced. Name a folder in it.",
                code="not_replaceable",
            )
        self._home = self._target.with_name(f".{self._target.name}{PARTIAL}")
        self._journal = self._home / "journal"
        super().__init__(destination, Location.of(self._home))

    @property
    def _folder(self) -> Path:
        return self._home / self.journal.run  # out of the reach of an earlier run's stray workers

    @contextmanager
    def claimed(self) -> Iterator[None]:
        from filelock import FileLock, Timeout

        if (aside := self._home / "replaced").exists():
            raise ReloomError(
                f"An interrupted --overwrite of reloom 0.1 left the former {self.destination} in {aside}, "
                "perhaps with files of yours. Move that folder away first.",
                code="unfinished_output",
            )
        self._home.mkdir(parents=True, exist_ok=True)
        path = self._home / "lock"
        lock = FileLock(path, blocking=False)  # where there is no flock, the file's existence is the lock
        try:
            lock.acquire()
        except Timeout:
            raise self.in_use(f" If none is running on any machine, remove {path}.") from None
        try:
            if self._journal.exists():
                self.journal = Journal.parse(self._journal.read_bytes().splitlines())
            yield
        finally:
            try:
                if not self._journal.exists():
                    self.discard()
                    with suppress(OSError):  # Windows removes it on release
                        path.unlink()
            finally:
                lock.release()
                with suppress(OSError):  # it holds a journal, or the next run's lock
                    self._home.rmdir()

    def is_occupied(self) -> bool:
        return self._target.exists()

    def is_published(self) -> bool:
        return bool(self.journal.stamps) and len(self._placed()) == len(self.journal.stamps)

    def _placed(self) -> list[str]:
        return [
            name
            for name, stamp in self.journal.stamps.items()
            if not (self._folder / name).exists() and _stamp(self._target / name) == stamp
        ]

    def cut(self, files: Sequence[OutputFile]) -> list[Job]:
        return plan_jobs(files)

    def begin(self, journal: Journal, *, replacing: bool, checking: bool) -> None:
        self.journal = journal  # `prepare` stores it

    def prepare(self, sizes: Mapping[str, int], jobs: Sequence[Job], last: Collection[str]) -> None:
        for name in reversed(self._placed()):  # back, so that publishing starts from one state only
            _move(self._target / name, self._folder / name)
        intact = {name for name, size in sizes.items() if self._has(name, size)}
        done = self.journal.jobs
        self.journal.jobs = {j.number: done[j.number] for j in jobs if j.number in done and j.file in intact}
        self.journal.publishing, self.journal.stamps = False, {}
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
        written = sum(_room_taken(file.stat()) for file in self._folder.rglob("*") if file.is_file())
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
        path = os.path.join(self._folder, job.file)
        return partial(_write_range, path, job.offset, on_cluster, self._is_large)

    @property
    def _is_large(self) -> bool:
        return bool(self.journal.identity["bytes"] > _SMALL_OUTPUT_BYTES)

    def let_go(self, job: Job) -> bool:
        if not self._is_large:
            return False
        with open(self._folder / job.file, "rb", buffering=0) as file:
            return write_out(file.fileno(), job.offset, job.size)

    def record_jobs(self, done: Mapping[int, Done], files: Collection[str]) -> None:
        for name in files:
            _sync(self._folder / name)
            if self._is_large:
                with open(self._folder / name, "rb", buffering=0) as file:
                    evict(file.fileno())
        super().record_jobs(done, files)

    def _append(self, entry: bytes) -> None:
        _write_durably(self._journal, "ab", entry)

    def assemble(self) -> Location:
        return Location.of(self._folder)

    def publish(self, survey: Callable[[], dict[str, str]]) -> None:
        _sync_folders(self._folder, self.journal.files)
        _sync(self._home)
        doomed = survey()
        stamps = {name: _stamp(self._folder / name) for name in self.journal.files}
        self.record(publishing=True, doomed=doomed, stamps=stamps)
        if not self.is_occupied():
            self._folder.rename(self._target)
            _sync(self._target.parent)
            return
        # The folder itself stays, with its mode and all else that it holds. Old files go before any new one comes.
        self._remove(list(doomed))
        *first, last = self.journal.files
        for names in (first, [last]):
            _sync_folders(self._target, [*doomed, *first])
            for name in names:
                _move(self._folder / name, self._target / name)
        _sync_folders(self._target, [last])

    def _remove(self, names: Sequence[str]) -> None:
        for name in names:
            (self._target / name).unlink(missing_ok=True)
        for folder in sorted(_folders_of(self._target, names) - {self._target}, reverse=True):
            with suppress(OSError):  # it holds something else
                folder.rmdir()

    def discard(self) -> None:
        if not self.is_published():
            self._remove(self._placed()[::-1])
        self._journal.unlink(missing_ok=True)
        self._journal.with_suffix(".new").unlink(missing_ok=True)
        for folder in list(self._home.iterdir()):
            if folder.is_dir():
                shutil.rmtree(folder, ignore_errors=True)
        self.journal = Journal()


def _stamp(file: Path) -> str:
    return Location.of(file).stamp() if file.is_file() else ""


def _room_taken(status: os.stat_result) -> int:
    return getattr(status, "st_blocks", status.st_size // 512) * 512  # Windows makes no holes


def _move(file: Path, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    file.replace(to)


def _folders_of(top: Path, names: Iterable[str]) -> set[Path]:
    return {top / folder for name in names for folder in Path(name).parents}


def _sync_folders(top: Path, names: Iterable[str]) -> None:
    for folder in filter(Path.is_dir, _folders_of(top, names)):
        _sync(folder)


def _write_range(path: str, offset: int, on_cluster: bool, is_large: bool, blocks: Blocks) -> str:
    if on_cluster and not os.path.exists(path):
        raise StorageError(
            f"Another machine cannot see {path}. Every node needs the same files at the same paths."
        )
    with open(path, "r+b") as file:
        file.seek(offset)
        for block in blocks(partial(_copy_range, file)):
            file.write(block)
        file.flush()
        if on_cluster:  # the driver cannot flush another machine's cache
            os.fsync(file.fileno())
            evict(file.fileno())
        elif is_large:  # This starts the disk on these bytes.
            evict(file.fileno(), offset, file.tell() - offset)
    return ""


def _copy_range(file: BinaryIO, source: ByteSource, offset: int, length: int) -> int:
    if not (isinstance(source, Location) and isinstance(source.files, LocalFiles)):
        return 0
    file.flush()
    done = source.files.copy_range(source.path, offset, length, file.fileno(), at := file.tell())
    file.seek(at + done)
    return done


def _write_durably(path: Path, mode: str, content: bytes) -> None:
    with open(path, mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync(path: Path) -> None:
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not is_folder or error.errno not in _NO_FOLDER_SYNC:
            raise
