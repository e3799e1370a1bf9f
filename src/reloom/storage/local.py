"""Positioned reads of local files."""

import os
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from reloom.errors import ReloomError, StorageError

_OPEN_FILES_PER_THREAD = 8


class _Thread(threading.local):
    descriptors: dict[str, int] | None = None


_thread = _Thread()


@contextmanager
def keeping_files_open() -> Iterator[dict[str, int]]:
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
            os.close(descriptor)


@contextmanager
def _refusing(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ReloomError(f"{path} is missing.") from None
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from None
    except (OverflowError, ValueError) as error:
        raise ReloomError(f"{path} cannot be read: {error}.") from None


@dataclass(frozen=True)
class LocalFiles:
    is_file = staticmethod(os.path.isfile)
    is_dir = staticmethod(os.path.isdir)

    def afresh(self) -> "LocalFiles":
        return self

    def show(self, path: str) -> str:
        return path

    def stamp(self, path: str) -> str:
        with _refusing(path):
            status = os.stat(path)
        return f"{status.st_size} {status.st_mtime_ns}"

    def names(self, path: str) -> list[str]:
        with _refusing(path):
            return os.listdir(path)

    def size(self, path: str) -> int:
        with _refusing(path):
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ReloomError(f"{path} is not a regular file.")
        return status.st_size

    def read_ranges(self, path: str, ranges: Iterable[tuple[int, memoryview]]) -> None:
        # Reads, not mmap: a mapped file that shrinks kills the process.
        with _refusing(path), keeping_files_open() as descriptors:
            if path not in descriptors:
                if len(descriptors) >= _OPEN_FILES_PER_THREAD:
                    os.close(descriptors.pop(next(iter(descriptors))))
                descriptors[path] = os.open(path, os.O_RDONLY)
            descriptor = descriptors[path]
            for offset, buffer in ranges:
                done = 0
                while done < len(buffer):
                    count = os.preadv(descriptor, [buffer[done:]], offset + done)
                    if not count:
                        raise ReloomError(
                            f"{path} is cut short: it ends before byte {offset + len(buffer):,}."
                        )
                    done += count
