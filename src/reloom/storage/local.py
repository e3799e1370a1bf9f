"""Reads of local files, each pinned to what it was when it was first looked at."""

import io
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from reloom.errors import ReloomError, StorageError
from reloom.storage.kernel_copies import KernelCopies
from reloom.storage.page_cache import CachedFile, cached_file

_OPEN_FILES_PER_THREAD = 8


class _Thread(threading.local):
    descriptors: dict[str, io.FileIO] | None = None


_thread = _Thread()


@contextmanager
def keeping_files_open() -> Iterator[dict[str, io.FileIO]]:
    """Lets this thread's reads share a few descriptors: opening is slow on cluster file systems."""
    if _thread.descriptors is not None:
        yield _thread.descriptors
        return
    descriptors = _thread.descriptors = {}
    try:
        yield descriptors
    finally:
        _thread.descriptors = None
        for descriptor in descriptors.values():
            descriptor.close()


@contextmanager
def _refusing(path: str, was_seen: bool = False) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        if was_seen:  # network file systems lose a file for a moment, which is no reason to give up the work
            raise StorageError(f"{path} is missing.") from None
        raise ReloomError(f"{path} is missing.", code="not_found") from None
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from None
    except (OverflowError, ValueError) as error:
        raise ReloomError(f"{path} cannot be read: {error}.") from None


class _Pin(NamedTuple):
    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> "_Pin":
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


def changed(file: object, is_shorter: bool = False) -> ReloomError:
    how = " is cut short: it" if is_shorter else ""
    return ReloomError(f"{file}{how} changed while it was being converted or read.", code="source_changed")


@dataclass(frozen=True)
class LocalFiles:
    _pins: dict[str, _Pin] = field(default_factory=dict, compare=False, repr=False)
    _kernel: KernelCopies = field(default_factory=KernelCopies, compare=False, repr=False)
    _cached: dict[str, CachedFile] = field(default_factory=dict, compare=False, repr=False)

    is_file = staticmethod(os.path.isfile)
    is_dir = staticmethod(os.path.isdir)

    def __reduce__(self) -> tuple[type["LocalFiles"], tuple[()]]:
        return LocalFiles, ()  # another machine may number the inodes differently; the driver holds the pins

    def afresh(self) -> "LocalFiles":
        return LocalFiles()

    def show(self, path: str) -> str:
        return path

    def stamp(self, path: str) -> str:
        return f"{self.size(path)} {self._pins[path].modified}"

    def require_unchanged(self, paths: Iterable[str]) -> None:
        for path in paths:
            with _refusing(path, was_seen=True):
                self._require_pinned(path, os.stat(path))

    def _require_pinned(self, path: str, status: os.stat_result) -> None:
        if (pin := self._pins.get(path)) and pin != _Pin.of(status):
            raise changed(path, is_shorter=status.st_size < pin.size)

    def names(self, path: str) -> list[str]:
        with _refusing(path):
            return os.listdir(path)

    def size(self, path: str) -> int:
        if path not in self._pins:
            with _refusing(path):
                status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise ReloomError(f"{path} is not a regular file.")
            self._pins[path] = _Pin.of(status)
        return self._pins[path].size

    def read_ranges(self, path: str, ranges: Iterable[tuple[int, memoryview]]) -> None:
        # Reads, not mmap: a mapped file that shrinks kills the process.
        with _refusing(path, was_seen=True), keeping_files_open() as descriptors:
            file = self._kept(path, descriptors)
            cached = cached_file(self._cached, path, file.fileno())
            for offset, buffer in ranges:
                done = 0
                if cached:
                    cached.will_read(file.fileno(), offset, offset + len(buffer))
                    done = cached.read_uncached(file.fileno(), offset, buffer)
                file.seek(offset + done)
                while done < len(buffer):
                    count = file.readinto(buffer[done:])
                    if not count:
                        raise ReloomError(
                            f"{path} is cut short: it ends before byte {offset + len(buffer):,}.",
                            code="damaged",
                        )
                    done += count

    def read_if_cached(self, path: str, start: int, stop: int, read: Callable[[int], bool]) -> bool:
        """Gives `read` a descriptor if that range is in memory, where reads may skip about and lose no read-ahead."""
        with _refusing(path, was_seen=True), keeping_files_open() as descriptors:
            descriptor = self._kept(path, descriptors).fileno()
            if not (cached := cached_file(self._cached, path, descriptor)):
                return False
            cached.will_read(descriptor, start, stop)
            return cached.was_cached(start, stop) and read(descriptor)

    def copy_range(self, path: str, offset: int, length: int, target: int, at: int) -> int:
        """Has the kernel copy or share bytes, to `at` in the open file `target`, and says how many it did.

        It may stop anywhere, for any reason. Reading and writing the rest then works, or tells which side failed.
        """
        with _refusing(path, was_seen=True), keeping_files_open() as descriptors:
            file = self._kept(path, descriptors)
            if cached := cached_file(self._cached, path, file.fileno()):
                cached.will_read(file.fileno(), offset, offset + length)
            return self._kernel.copy(file.fileno(), offset, length, target, at)

    def _kept(self, path: str, descriptors: dict[str, io.FileIO]) -> io.FileIO:
        if path not in descriptors:
            if len(descriptors) >= _OPEN_FILES_PER_THREAD:
                descriptors.pop(next(iter(descriptors))).close()
            descriptors[path] = self._opened(path)
        return descriptors[path]

    def _opened(self, path: str) -> io.FileIO:
        file = io.FileIO(path)
        try:
            self._require_pinned(path, os.fstat(file.fileno()))
        except BaseException:
            file.close()
            raise
        return file
