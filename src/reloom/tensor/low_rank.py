"""Weights with an adapter's update added. The sum is taken in float32 and rounded once."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from reloom.tensor import compiled
from reloom.tensor.boxes import Shape, cover, slices
from reloom.tensor.computed import Rounded, cast, in_whole_bands, round_into
from reloom.tensor.dtypes import FLOAT32, Array
from reloom.tensor.lazy import BLOCK_BYTES, Tensor

# BLAS rounds differently for different shapes. Products are taken on this fixed grid, so that a value does not
# depend on the window through which it is read.
_ROWS, _COLUMNS = 64, 4096
_SAMPLED_ROWS = 16
_BAND = 1 << 19  # elements of the base that are read at once


@dataclass(frozen=True, slots=True)
class Merged(Rounded):
    """A window on `base + scale * left @ right`. With `magnitudes`, each row (or column) is given that length."""

    base: Tensor
    left: Tensor
    right: Tensor
    scale: float
    name: str
    magnitudes: Tensor | None = None
    by_column: bool = False
    starts: Shape = (0, 0)
    _gains: list[Array] = field(default_factory=list, compare=False, repr=False)  # shared by all windows

    @property
    def block_bytes(self) -> int:
        least = max(4 * BLOCK_BYTES, self.base.block_bytes)  # each block reads all of `right`
        return in_whole_bands(self, _ROWS, least)

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return replace(self, shape=sizes, starts=(self.starts[0] + starts[0], self.starts[1] + starts[1]))

    def inputs(self) -> list[Tensor]:
        if self.magnitudes is not None:
            return [self.base, self.left, self.right, self.magnitudes]
        return [self.base.window(self.starts, self.shape), self.left, self.right]

    def fill(self, out: Array) -> None:
        gains = None if self.magnitudes is None else self._gains_for(self.magnitudes)
        for starts, update, stored in self._cells(self.starts, self.shape):
            target = out[slices((starts[0] - self.starts[0], starts[1] - self.starts[1]), update.shape)]
            if gains is None and compiled.add(target, update, stored):
                continue
            sums = _sum(update, stored)
            if gains is not None:
                with np.errstate(all="ignore"):
                    sums *= gains[slices(starts, sums.shape)]
            round_into(target, sums, self.name)

    def _gains_for(self, magnitudes: Tensor) -> Array:
        if not self._gains:
            axis, squares = int(self.by_column), np.zeros(magnitudes.shape)
            with np.errstate(all="ignore"):
                for starts, update, stored in self._cells((0, 0), self.base.shape):
                    sums = _sum(update, stored)
                    place = slice(starts[axis], starts[axis] + sums.shape[axis])
                    squares[place] += np.square(sums).sum(1 - axis)
                gains = (_floats(magnitudes) / np.sqrt(squares)).astype(FLOAT32)
            self._gains.append(np.expand_dims(gains, 1 - axis))
        return np.broadcast_to(self._gains[0], self.base.shape)

    def _cells(self, starts: Shape, sizes: Shape) -> Iterator[tuple[Shape, Array, Array]]:
        """Gives where each cell of the grid starts, its update and its base, as far as it lies in this window."""
        (top, first), bottom, last = starts, starts[0] + sizes[0], starts[1] + sizes[1]
        rights = [
            (start, stop, cell, _floats(self.right.narrow(1, cell, min(cell + _COLUMNS, self.base.shape[1]))))
            for start, stop, cell in _cells(first, last, _COLUMNS)
        ]
        band_size = max(_BAND, self.base.block_bytes // self.base.dtype.itemsize)
        for upper, lower, _ in _cells(top, bottom, max(1, band_size // sizes[1] // _ROWS) * _ROWS):
            base = self.base.window((upper, first), (lower - upper, sizes[1])).read()
            origin = upper - upper % _ROWS
            lefts = _floats(self.left.narrow(0, origin, min(lower + -lower % _ROWS, self.base.shape[0])))
            lefts *= self.scale
            for row, end, band in _cells(upper, lower, _ROWS):
                for start, stop, cell, right in rights:
                    stored = base[row - upper : end - upper, start - first : stop - first]
                    with np.errstate(all="ignore"):
                        update = lefts[band - origin : band - origin + _ROWS] @ right
                    yield (row, start), update[row - band : end - band, start - cell : stop - cell], stored

    def update_and_error(self) -> tuple[float, float, float]:
        """Gives the squared lengths of the update, of the error and of the sums, in the first rows of this window."""
        sample = replace(self, shape=(min(self.shape[0], _SAMPLED_ROWS), self.shape[1]), magnitudes=None)
        exact = _floats(sample).astype(float)
        with np.errstate(all="ignore"):
            update = exact - _floats(self.base.window(self.starts, sample.shape))
            error = exact - exact.astype(self.dtype).astype(float)
            return (
                float(np.square(update).sum()),
                float(np.square(error).sum()),
                float(np.square(exact).sum()),
            )


@dataclass(frozen=True, slots=True)
class Sum(Rounded):
    """`base + scale * term`."""

    base: Tensor
    term: Tensor
    scale: float
    name: str

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        base, term = self.base.window(starts, sizes), self.term.window(starts, sizes)
        return replace(self, shape=sizes, base=base, term=term)

    def fill(self, out: Array) -> None:
        for starts, sizes in cover(self.shape, 0, self.size, _BAND):
            base, term = (_floats(tensor.window(starts, sizes)) for tensor in (self.base, self.term))
            round_into(out[slices(starts, sizes)], base + self.scale * term, self.name)


def _cells(start: int, stop: int, step: int) -> list[tuple[int, int, int]]:
    """Gives a range cut at the multiples of `step`: where each part starts and stops, and where its cell starts."""
    return [(max(at, start), min(at + step, stop), at) for at in range(start - start % step, stop, step)]


def _sum(update: Array, stored: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.add(update, stored, out=update, dtype=FLOAT32, casting="unsafe"))


def _floats(tensor: Tensor) -> Array:
    return cast(tensor, FLOAT32, "The adapter").read()
