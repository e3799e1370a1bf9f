"""The codes and scales of block FP8 and of MXFP4. Each is computed from the weights alone, in any order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from reloom.errors import ReloomError
from reloom.tensor.boxes import Shape
from reloom.tensor.computed import cast, in_whole_bands
from reloom.tensor.dtypes import BFLOAT16, FLOAT32, FLOAT64, Array, DType, bits
from reloom.tensor.fp4 import GROUP, LARGEST_SAFE_SCALE, MAGNITUDES
from reloom.tensor.lazy import BLOCK_BYTES, Tensor

LARGEST_FP8 = 448
_STEP = 1 << 17  # elements; with fewer, threads queue for the GIL, and with more, temporaries leave the cache
_BAND = 1 << 22  # elements that are read at once


# By window of the codes: its size, and the squared lengths of the error and of the weights.
Errors = dict[Shape, tuple[int, float, float]]


@dataclass(frozen=True, slots=True)
class Fp8Scheme:
    block: Shape = (128, 128)
    scale_dtype: DType = FLOAT32
    powers_of_two: bool = False

    def scales(self, values: Array, name: str) -> Array:
        """Of a row of blocks, as they will be stored."""
        # The greatest as signed integers is the greatest positive value, and as unsigned ones the most negative.
        both = (values.view(f"{kind}{values.itemsize}").max(axis=0) for kind in "iu")
        columns = np.maximum(*map(magnitudes, both))
        edges = np.arange(0, len(columns), self.block[1])
        peaks = np.maximum.reduceat(columns, edges).view(values.dtype)
        return scales_for(peaks, LARGEST_FP8, self.scale_dtype, name, self.powers_of_two)


def scales_for(peaks: Array, largest: int, dtype: DType, name: str, powers_of_two: bool = False) -> Array:
    """That bring each peak to the `largest` code."""
    peaks, least = (
        _finite(peaks, name),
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

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return replace(self, shape=sizes, starts=tuple(map(int.__add__, self.starts, starts)))

    def _note(self, error: float, length: float) -> None:
        if self.errors is not None:
            self.errors[self.starts] = self.size, error, length

    def _needed(self) -> Tensor:
        """The whole blocks of the source that this window is computed from."""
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
class Fp8Scales(FromWeights):
    scheme: Fp8Scheme

    def _needed(self) -> Tensor:
        return self._blocks(self.scheme.block, self.starts, tuple(map(int.__add__, self.starts, self.shape)))

    def fill(self, out: Array) -> None:
        needed, height = self._needed(), self.scheme.block[0]
        for band, top in enumerate(range(0, needed.shape[0], height)):
            values = needed.narrow(0, top, min(top + height, needed.shape[0])).read()
            out[band] = self.scheme.scales(values, self.name)


@dataclass(frozen=True, slots=True)
class Fp8Codes(FromWeights):
    scheme: Fp8Scheme

    @property
    def block_bytes(self) -> int:
        # A row of blocks that two windows share is read twice.
        return in_whole_bands(self, self.scheme.block[0], 8 * BLOCK_BYTES)

    def _needed(self) -> Tensor:
        spans = list(zip(self.starts, self.shape, self.scheme.block, strict=True))
        starts = tuple(start // step for start, _, step in spans)
        return self._blocks(
            self.scheme.block, starts, tuple(-(-(start + size) // step) for start, size, step in spans)
        )

    def fill(self, out: Array) -> None:
        needed, (height, width), (rows, columns) = self._needed(), self.scheme.block, self.shape
        above, before, step = self.starts[0] % height, self.starts[1] % width, max(1, _STEP // columns)
        blocks, rounder = (
            np.arange(before, before + columns) // width,
            Fp8Rounder((min(step, rows), columns)),
        )
        for top in range(0, needed.shape[0], height):
            values = needed.narrow(0, top, min(top + height, needed.shape[0])).read()
            rounder.divisors[:] = self.scheme.scales(values, self.name).astype(FLOAT32)[blocks]
            stop = min(top + len(values), above + rows)
            for row in range(max(top, above), stop, step):
                part = values[row - top : min(row + step, stop) - top, before : before + columns]
                rounder.round(part, bits(out)[row - above : row - above + len(part)])
        self._note(rounder.error, rounder.length)


class Fp8Rounder:
    """Rounds by adding a power of two that is so large that the sum keeps only FP8's bits. That is faster than a
    table, and leaves the rounded value at hand, so that the error costs little."""

    def __init__(self, shape: Shape) -> None:
        self._buffers = np.empty((5, *shape), FLOAT32)
        self.divisors, self._buffers[4] = self._buffers[3], 2.0**-6  # below this, FP8's steps stay the same
        self.error = self.length = 0.0

    def round(self, values: Array, out: Array) -> None:
        scaled, large, total, divisors, least = self._buffers[:, : len(values)]
        with np.errstate(all="ignore"):
            np.copyto(scaled, values)
            self.length += float(np.vdot(scaled, scaled))
            signs = np.signbit(scaled).view(np.uint8)
            np.abs(scaled, out=scaled)
            scaled /= divisors
            exponents = bits(np.maximum(scaled, least, out=large))
            exponents >>= 23
            # 2 ** 20 times the value's power of two, with that power's first code in the lowest bits.
            exponents *= (1 << 23) + 8
            exponents += (20 << 23) - 121 * 8
            np.add(scaled, large, out=total)
            np.copyto(out, bits(total), casting="unsafe")
            signs *= 0x80
            out |= signs
            total -= large
            total -= scaled
            total *= divisors
            self.error += float(np.vdot(total, total))


@dataclass(frozen=True, slots=True)
class Fp4Scales(FromWeights):
    def _needed(self) -> Tensor:
        return self._blocks((1, GROUP), self.starts, tuple(map(int.__add__, self.starts, self.shape)))

    def fill(self, out: Array) -> None:
        needed = self._needed()
        for top in range(0, len(out), step := max(1, _BAND // needed.shape[1])):
            values = needed.narrow(0, top, min(top + step, len(out))).read()
            bits(out)[top : top + step] = _exponents(values, self.name)


@dataclass(frozen=True, slots=True)
class Fp4Codes(FromWeights):
    """Bytes [rows, groups, 16] as they are stored, or [rows, groups x 16]."""

    @property
    def block_bytes(self) -> int:
        return 4 * BLOCK_BYTES

    def _groups(self) -> tuple[int, int]:
        each = GROUP // 2 if len(self.shape) == 2 else 1
        return self.starts[1] // each, -(-(self.starts[1] + self.shape[1]) // each)

    def _needed(self) -> Tensor:
        first, last = self._groups()
        return self._blocks((1, GROUP), (self.starts[0], first), (self.starts[0] + self.shape[0], last))

    def fill(self, out: Array) -> None:
        values, skip = self._needed().read(), self.starts[-1] % (GROUP // 2)
        error = length = 0.0
        for row in range(0, len(values), step := max(1, _STEP // values.shape[1])):
            part = values[row : row + step]
            scaled = part.astype(FLOAT32).reshape(len(part), -1, GROUP)
            length += float(np.vdot(scaled, scaled))
            scaled *= (factors := np.ldexp(np.float32(1), 127 - _exponents(part, self.name))[..., None])
            codes = _fp4_codes().take(_shortened(scaled), mode="clip")
            lost = (np.array(MAGNITUDES, FLOAT32).take(codes & 7, mode="clip") - np.abs(scaled)) / factors
            error += float(np.vdot(lost, lost))
            pairs = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(len(part), *out.shape[1:-1], -1)
            bits(out)[row : row + step] = pairs[..., skip : skip + out.shape[-1]]
        self._note(error, length)


def measured_error(codes: Sequence[Tensor]) -> float | None:
    """The length of the error over that of the weights, if this process has computed each of the codes once."""
    noted = [
        window for part in codes if isinstance(part, FromWeights) for window in (part.errors or {}).values()
    ]
    size, error, length = (sum(window[index] for window in noted) for index in range(3))
    is_whole = size == sum(part.size for part in codes) and math.isfinite(length)
    return math.sqrt(error / (length or 1)) if is_whole else None


def _exponents(values: Array, name: str) -> Array:
    """Plus 127: for each group, of the least power of two that brings it within 6, so that nothing is clipped."""
    peaks = magnitudes(values).reshape(len(values), -1, GROUP).max(axis=2).view(values.dtype)
    rounded_up = (
        _finite(peaks, name).view(np.int32) + 0x3FFFFF
    ) >> 23  # carries if the mantissa is above 1.5
    exponents: Array = np.clip(rounded_up - 2, 0, LARGEST_SAFE_SCALE)
    return exponents


def magnitudes(values: Array) -> Array:
    """As integers, which are in the same order, with NaN above all."""
    unsigned: Array = bits(values) & ((1 << (8 * values.itemsize - 1)) - 1)
    return unsigned


def _finite(peaks: Array, name: str) -> Array:
    with np.errstate(all="ignore"):
        peaks = peaks.astype(FLOAT32)
    if not np.isfinite(peaks).all():
        raise ReloomError(f"{name} holds NaN or infinity, which cannot be quantised.")
    return peaks


def _shortened(values: Array) -> Array:
    """The upper 16 bits of each float32, the last of them set if any lower one is. That rounds as the whole does."""
    whole = bits(values)
    lower: Array = whole & 0xFFFF
    lower += 0xFFFF
    lower |= whole
    lower >>= 16
    return lower


def _every_bfloat16() -> Array:
    with np.errstate(all="ignore"):
        values: Array = np.nan_to_num(np.arange(1 << 16, dtype=np.uint16).view(BFLOAT16).astype(FLOAT32))
    return values


@cache
def _fp4_codes() -> Array:
    """The nearest, and the even one of two that are as near."""
    values, halfway = _every_bfloat16(), np.add(MAGNITUDES[:-1], MAGNITUDES[1:]) / 2
    low, high = np.searchsorted(halfway, abs(values), "left"), np.searchsorted(halfway, abs(values), "right")
    codes: Array = np.where(low % 2, high, low) + 8 * np.signbit(values)
    return codes.astype(np.uint8)
