"""The arithmetic that the quantised formats share. Codes and scales come from the weights alone, in any order."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from reloom.errors import ReloomError
from reloom.quant.found_rows import FoundRows
from reloom.tensor import compiled
from reloom.tensor.boxes import Shape
from reloom.tensor.compiled import Scales
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32, FLOAT64, Array, DType, bits
from reloom.tensor.lazy import Tensor

LARGEST_FP8 = 448
STEP = 1 << 17  # With fewer elements, threads queue for the GIL; with more, temporaries leave the cache.
BAND = 1 << 19  # Compiled code has no temporaries, and takes this many.


# By window of the codes: its size, and the squared lengths of the error and of the weights.
Errors = dict[Shape, tuple[int, float, float]]


def scales_for(peaks: Array, largest: int, dtype: DType, name: str, powers_of_two: bool = False) -> Array:
    """They bring each peak to the `largest` code."""
    peaks, least = (
        finite(peaks, name),
        float(np.finfo(np.float16 if dtype == np.float16 else np.float32).tiny),
    )
    scales = np.where(peaks > 0, np.maximum(peaks / largest, least), 1)
    if powers_of_two:
        scales = np.exp2(np.ceil(np.log2(scales.astype(FLOAT64))))
    with np.errstate(over="ignore"):
        stored: Array = scales.astype(dtype)
    if dtype == np.float16 and not np.isfinite(stored).all():
        raise ReloomError(f"{name} needs scales that are beyond the range of float16.")
    return stored


@dataclass(frozen=True, slots=True)
class FromWeights(Tensor):
    source: Tensor
    name: str
    starts: Shape
    # Shared by all windows.
    errors: Errors | None = field(default=None, compare=False, repr=False, kw_only=True)
    # The codes that are written leave their scales here.
    leaves: FoundRows | None = field(default=None, compare=False, repr=False, kw_only=True)

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return replace(self, shape=sizes, starts=tuple(map(int.__add__, self.starts, starts)))

    def _note(self, error: float, length: float) -> None:
        if self.errors is not None:
            self.errors[self.starts] = self.size, error, length

    def _leave(self, top: int, scales: Array, columns: int) -> None:
        """The scales are found from so many columns, and are worth keeping only if those are whole rows."""
        if self.leaves and columns == self.source.shape[1]:
            self.leaves.put(top, scales)

    def _needed(self) -> Tensor:
        """Gives the whole blocks of the source that this window is computed from."""
        raise NotImplementedError

    def inputs(self) -> list[Tensor]:
        return [self._needed()]

    def _blocks(self, block: Shape, starts: Shape, stops: Shape) -> Tensor:
        needed = self.source
        for axis in (0, 1):
            needed = needed.narrow(
                axis, starts[axis] * block[axis], min(stops[axis] * block[axis], needed.shape[axis])
            )
        return cast(needed, FLOAT32, self.name) if needed.dtype == FLOAT64 else needed


@dataclass(frozen=True, slots=True)
class FoundScales(FromWeights):
    """A matrix of scales. Writing the codes finds them too, and leaves them in `found` for this to take."""

    found: FoundRows = field(default_factory=FoundRows, compare=False, repr=False, kw_only=True)

    @property
    def summarised_bytes(self) -> int:
        return self._needed().nbytes

    def _compute(self, out: Array) -> None:
        raise NotImplementedError

    def fill(self, out: Array) -> None:
        for start, stop in self.found.take(self.starts, out):
            rows = self.narrow(0, start, stop)
            assert isinstance(rows, FoundScales)
            rows._compute(out[start:stop])


def round_to_fp8(out: Array, values: Array, scales: Scales, squares: Array) -> None:
    """Adds the squared lengths of the error and of the values to `squares`.

    It rounds by adding a power of two that is so large that the sum keeps only FP8's bits. That is faster than a
    table, and leaves the rounded value at hand, so that the error costs little.
    """
    if compiled.to_fp8(out, values, scales, squares):
        return
    for rows, exact, divisors in in_steps(values, scales):
        with np.errstate(all="ignore"):
            scaled = np.abs(exact) / divisors
            large = np.maximum(scaled, np.float32(2.0**-6))  # Below this, FP8's steps stay the same.
            exponents = bits(large)
            exponents >>= 23
            # This is 2 ** 20 times the value's power of two, with that power's first code in the lowest bits.
            exponents *= (1 << 23) + 8
            exponents += (20 << 23) - 121 * 8
            total = scaled + large
            out[rows] = bits(total).astype(np.uint8) | np.signbit(exact).view(np.uint8) * np.uint8(0x80)
            total -= large
            total -= scaled
            total *= divisors
            squares += np.vdot(total, total), np.vdot(exact, exact)


def in_steps(values: Array, scales: Scales) -> Iterator[tuple[slice, Array, Array]]:
    """Gives a few rows at a time, in float32, with the scale of each value."""
    groups = (np.arange(values.shape[1]) + scales.skip) // scales.width
    table = np.atleast_2d(scales.values).astype(FLOAT32)
    for top in range(0, len(values), step := max(1, STEP // values.shape[1])):
        rows = slice(top, top + step)
        yield (
            rows,
            values[rows].astype(FLOAT32),
            (table[rows] if len(table) > 1 else table).take(groups, axis=1),
        )


def measured_error(codes: Sequence[Tensor]) -> float | None:
    """Gives the length of the error over that of the weights, if this process has computed each of the codes once."""
    noted = [
        window for part in codes if isinstance(part, FromWeights) for window in (part.errors or {}).values()
    ]
    size, error, length = (sum(window[index] for window in noted) for index in range(3))
    is_whole = size == sum(part.size for part in codes) and math.isfinite(length)
    return math.sqrt(error / (length or 1)) if is_whole else None


def magnitudes(values: Array) -> Array:
    """Gives them as integers, which are in the same order, with NaN above all."""
    unsigned: Array = bits(values) & ((1 << (8 * values.itemsize - 1)) - 1)
    return unsigned


def group_peaks(values: Array, width: int, over_rows: bool = False) -> Array:
    """Gives the greatest magnitude in each `width` columns, of each row or of all rows."""
    out = np.empty((1 if over_rows else len(values), -(-values.shape[1] // width)), values.dtype)
    if compiled.peaks(out, values, width):
        return out
    if over_rows:
        # The greatest as signed integers is the greatest positive value, and as unsigned ones the most negative.
        both = (values.view(f"{kind}{values.itemsize}").max(axis=0, keepdims=True) for kind in "iu")
        sizes = np.maximum(*map(magnitudes, both))
    else:
        sizes = magnitudes(values)
    peaks: Array = np.maximum.reduceat(sizes, np.arange(0, values.shape[1], width), axis=1)
    return peaks.view(values.dtype)


def peak_of(matrix: Tensor) -> Array:
    """Gives the greatest magnitude, as an array of one value."""
    peaks = np.concatenate([group_peaks(block[None], len(block)) for block in matrix.blocks()], axis=1)
    return group_peaks(peaks, peaks.size).reshape(1)


def finite(peaks: Array, name: str) -> Array:
    with np.errstate(all="ignore"):
        peaks = peaks.astype(FLOAT32)
    if not np.isfinite(peaks).all():
        raise ReloomError(f"{name} holds NaN or infinity, which cannot be quantised.")
    return peaks
