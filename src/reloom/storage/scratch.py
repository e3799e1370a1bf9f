"""A temporary file that has no name, so that nobody else can open it and no crash can leave it behind."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from reloom.errors import StorageError


class ScratchFile:
    """Its room is given back once nothing refers to it."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._size, self._lock = folder or tempfile.gettempdir(), 0, threading.Lock()
        with self._blaming_the_disk():
            file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        self._descriptor = file.fileno()
        weakref.finalize(self, file.close)

    @contextmanager
    def _blaming_the_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"The source's chunks cannot be unpacked in {self._folder}: {error.strerror}."
            ) from None

    def add(self, data: memoryview) -> int:
        """Gives the offset at which it stored `data`."""
        with self._lock:
            offset, self._size = self._size, self._size + len(data)
        done = 0
        with self._blaming_the_disk():
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], offset + done)
        return offset

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        with self._blaming_the_disk():
            for offset, buffer in ranges:
                done = 0
                while done < len(buffer):
                    done += os.preadv(self._descriptor, [buffer[done:]], offset + done)
