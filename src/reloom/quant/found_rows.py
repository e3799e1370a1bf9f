"""Rows of scales that one job found on its way to the codes, kept until another job writes them.

That spares a second pass over the weights. Whatever is not here, as after a resume, is computed again.
"""

import threading

from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import Array

_MOST_BYTES = 32 << 20  # in one process
_OVERHEAD_BYTES = 256  # of an array


class _Kept:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.bands: dict[FoundRows, dict[int, Array]] = {}  # by first row; the oldest matrix comes first
        self.nbytes = 0

    def put(self, matrix: "FoundRows", top: int, rows: Array) -> None:
        if len(rows):
            self.remove(matrix, top)
            self.bands.setdefault(matrix, {})[top] = rows
            self.nbytes += rows.nbytes + _OVERHEAD_BYTES
        while self.nbytes > _MOST_BYTES:
            oldest, bands = next(iter(self.bands.items()))
            self.remove(oldest, next(iter(bands)))

    def remove(self, matrix: "FoundRows", top: int) -> None:
        if top in (bands := self.bands.get(matrix, {})):
            self.nbytes -= bands.pop(top).nbytes + _OVERHEAD_BYTES
            if not bands:
                del self.bands[matrix]


_kept = _Kept()


class FoundRows:
    """It stands for one matrix of scales."""

    def put(self, top: int, rows: Array) -> None:
        with _kept.lock:
            _kept.put(self, top, rows)

    def take(self, starts: Shape, out: Array) -> list[tuple[int, int]]:
        """Fills what it can of this window, and gives the start and stop of each run of rows that it could not."""
        (first, left), done, missing = starts, 0, []
        with _kept.lock:
            for top, rows in sorted(_kept.bands.get(self, {}).items()):
                start, stop = max(top - first, done), min(top + len(rows) - first, len(out))
                if start < stop:
                    missing.append((done, start))
                    out[start:stop] = rows[
                        first + start - top : first + stop - top, left : left + out.shape[1]
                    ]
                    _kept.remove(self, top)
                    _kept.put(self, top, rows[: first + start - top])
                    _kept.put(self, first + (done := stop), rows[first + stop - top :])
        return [(start, stop) for start, stop in (*missing, (done, len(out))) if start < stop]
