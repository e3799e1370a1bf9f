"""Checksums of bytes that are being read anyway, so that verifying them takes no second read."""

import threading
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from reloom.storage.location import ByteSource
from reloom.tensor.checksums import ChecksumKind, checksum

Run: TypeAlias = tuple[int, int, int]  # start, stop, and the checksum of the bytes between

_SHORTEST_RUN = 64 << 10  # a shorter one is cheaper to read again than to remember and join


class Tally:
    """Runs of bytes by source. All noting must end before the first look-up."""

    def __init__(self, kinds: Mapping[ByteSource, ChecksumKind], shortest_run: int = _SHORTEST_RUN) -> None:
        self.kinds, self._shortest_run = kinds, shortest_run
        self.runs: dict[ByteSource, list[Run]] = {source: [] for source in kinds}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Notes this thread's reads. Reads that follow on from each other, within one use, make one run."""
        _thread.tally, _thread.growing = self, {}
        try:
            yield
        finally:
            _thread.tally = None
            for (source, stop), (start, total) in _thread.growing.items():
                if stop - start >= self._shortest_run:
                    self.runs[source].append((start, stop, total))

    def close(self) -> None:
        self.kinds = {}
        for runs in self.runs.values():
            runs.sort()

    def has_seen(self, source: ByteSource, start: int, stop: int) -> bool:
        """Tells whether a run starts between `start` and `stop`."""
        runs = self.runs.get(source, [])
        return bisect_left(runs, (start,)) < bisect_left(runs, (stop,))


class _Thread(threading.local):
    tally: Tally | None = None
    growing: dict[tuple[ByteSource, int], tuple[int, int]]  # by where a run stops: its start and checksum


_thread = _Thread()


def is_tallied(source: ByteSource) -> bool:
    return bool(_thread.tally and source in _thread.tally.kinds)


def note_read(source: ByteSource, offset: int, data: memoryview) -> None:
    if (tally := _thread.tally) and (kind := tally.kinds.get(source)):
        start, total = _thread.growing.pop((source, offset), (offset, 0))
        _thread.growing[source, offset + len(data)] = start, checksum(kind, data, total)


def noted_runs(source: ByteSource, start: int, stop: int) -> Iterator[Run]:
    """Gives known runs between `start` and `stop`, in order and without overlap."""
    tally = _thread.tally
    runs = tally.runs.get(source, []) if tally and not tally.kinds else []
    for run in runs[bisect_left(runs, (start,)) : bisect_left(runs, (stop,))]:
        if start <= run[0] and run[1] <= stop:
            yield run
            start = run[1]
