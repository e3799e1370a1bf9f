"""A lock for storage that has none: a small object that its holder keeps changing. It needs no shared clock."""

import os
import threading
import time
from contextlib import suppress
from functools import partial

from reloom.errors import StorageError
from reloom.storage.remote import RemoteFiles

BEAT_SECONDS = 4.0
_MISSED_BEATS = 4  # after which the holder is taken for dead


class Lease:
    def __init__(self, files: RemoteFiles, path: str) -> None:
        self._files, self._path = files, path
        self._holder = os.urandom(16).hex().encode()
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def acquire(self) -> bool:
        """It fails if the holder is alive."""
        try:
            self._write("create")
        except (FileExistsError, StorageError):  # servers other than Amazon's say "it exists" in other words
            if self._files.content(self._path) is None:
                raise
        seen = self._read()
        if not seen.startswith(self._holder):
            for _ in range(4 * _MISSED_BEATS):
                time.sleep(BEAT_SECONDS / 4)
                if self._read() != seen:
                    return False
            self._write("overwrite")
            time.sleep(BEAT_SECONDS / 4)  # of two runs that waited together, the later to write wins
            if not self._is_held():
                return False
        self._heart.start()
        return True

    def require_held(self) -> None:
        if not self._is_held():
            raise StorageError(f"Another conversion has taken {self._files.show(self._path)}.")

    def release(self) -> None:
        self._released.set()
        self._heart.join()
        if self._is_held():
            self._files.request(self._path, "removed", partial(self._files.fs.rm_file, self._path))

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(StorageError, OSError):  # the conversion's own requests report an outage
                if self._is_held():
                    self._write("overwrite")

    def _is_held(self) -> bool:
        return self._read().startswith(self._holder)

    def _read(self) -> bytes:
        return self._files.content(self._path) or b""

    def _write(self, mode: str) -> None:
        self._files.put(self._path, self._holder + os.urandom(8).hex().encode(), mode)
