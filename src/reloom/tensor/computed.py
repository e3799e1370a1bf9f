"""The few operations that change values. Each runs block by block."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from reloom.errors import ReloomError
from reloom.tensor import compiled
from reloom.tensor.boxes import Shape, cover, slices
from reloom.tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, DType, bits
from reloom.tensor.lazy import BLOCK_BYTES, Tensor, Zeros

_STEP = 1 << 17  # elements; the temporaries of one step fit in a core's cache


def cast(tensor: Tensor, dtype: DType, name: str) -> Tensor:
    """Rounds as torch rounds. Reading it refuses, citing `name`, a finite value that `dtype` cannot hold."""

    def change(leaf: Tensor) -> Tensor:
        if isinstance(leaf, Rounded):
            return replace(leaf, dtype=dtype)  # rounded once, not by way of its default dtype
        if isinstance(leaf, Zeros):
            return Zeros(leaf.shape, dtype)
        return leaf if leaf.dtype == dtype else Computed(leaf.shape, dtype, leaf, name)

    return tensor.map_leaves(change, dtype)


def affine(
    tensor: Tensor, name: str, scale: float = 1.0, shift: float = 0.0, dtype: DType | None = None
) -> Tensor:
    """Gives `tensor * scale + shift`, computed in float32 or wider and rounded to `dtype` (by default its own)."""
    result = dtype or tensor.dtype
    return tensor.map_leaves(lambda leaf: Computed(leaf.shape, result, leaf, name, scale, shift), result)


@dataclass(frozen=True, slots=True)
class Computed(Tensor):
    source: Tensor
    name: str
    scale: float = 1.0
    shift: float = 0.0

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return self._of(self.source.window(starts, sizes))

    def reshape(self, shape: Shape) -> Tensor:
        return self._of(self.source.reshape(shape))

    def strip(self) -> tuple[Hashable, int] | None:
        found = self.source.strip()
        return found and ((found[0], self.dtype, self.name, self.scale, self.shift), found[1])

    def _of(self, source: Tensor) -> Tensor:
        return Computed(source.shape, self.dtype, source, self.name, self.scale, self.shift)

    def fill(self, out: Array) -> None:
        for starts, sizes in cover(self.shape, 0, self.size, 4 * _STEP):
            values = self.source.window(starts, sizes).read()
            if (self.scale, self.shift) != (1.0, 0.0):
                values = values.astype(FLOAT64 if values.dtype == FLOAT64 else FLOAT32) * self.scale
                values = np.asarray(values + self.shift if self.shift else values)
            round_into(out[slices(starts, sizes)] if self.shape else out, values, self.name)


@dataclass(frozen=True, slots=True)
class Rounded(Tensor):
    """Computed in float32 and then rounded to its dtype, which may therefore be replaced by another."""


def rescaled(tensor: Tensor, name: str, scale: float, dtype: DType) -> Tensor:
    """It is like `affine`, but a later cast takes the place of the rounding to `dtype`."""
    return tensor.map_leaves(lambda leaf: _Rescaled(leaf.shape, dtype, leaf, name, scale), dtype)


def before_rescaling(tensor: Tensor, scale: float) -> Tensor | None:
    """Gives what `rescaled` made `tensor` from, if it did so by this scale. Dividing would change some last bits."""
    others = []

    def change(leaf: Tensor) -> Tensor:
        if isinstance(leaf, _Rescaled) and leaf.scale == scale:
            return cast(leaf.source, leaf.dtype, leaf.name)
        others.append(leaf)
        return leaf

    found = tensor.map_leaves(change, tensor.dtype)
    return None if others else found


@dataclass(frozen=True, slots=True)
class _Rescaled(Computed, Rounded):
    def _of(self, source: Tensor) -> Tensor:
        return replace(self, shape=source.shape, source=source)


@dataclass(frozen=True, slots=True)
class Dequantised(Rounded):
    """A window on an 8-bit matrix, each block of which is multiplied by its own scale."""

    codes: Tensor
    scales: Tensor
    block: Shape
    name: str
    starts: Shape = (0, 0)

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        moved = self.starts[0] + starts[0], self.starts[1] + starts[1]
        return type(self)(sizes, self.dtype, self.codes, self.scales, self.block, self.name, moved)

    @property
    def block_bytes(self) -> int:
        return in_whole_bands(self, self.block[0], 4 * BLOCK_BYTES)  # each band of blocks needs its own table

    def inputs(self) -> list[Tensor]:
        return [self.codes.window(self.starts, self.shape), self.scales]

    def fill(self, out: Array) -> None:
        (top, left), (rows, columns), (height, width) = self.starts, self.shape, self.block
        first, last = left // width, (left + columns - 1) // width
        table_starts = (np.arange(left, left + columns) // width - first) * 256
        table_starts = table_starts.astype(np.min_scalar_type(table_starts[-1]))  # narrow sums are faster
        every_code = np.arange(256, dtype=np.uint8).view(self.codes.dtype).astype(FLOAT32)
        step = max(1, _STEP // columns)
        bands = range(top // height, (top + rows - 1) // height + 1)
        all_scales = self.scales.window((bands[0], first), (len(bands), last + 1 - first)).read()
        for band, scales in zip(bands, all_scales.astype(FLOAT32), strict=True):
            start, stop = max(top, band * height), min(top + rows, (band + 1) * height)
            codes = self.codes.window((start, left), (stop - start, columns)).read()
            target = out[start - top : stop - top]
            if compiled.from_fp8(target, codes, compiled.Scales(scales, width, left % width)):
                continue
            # A block has only 256 possible results, so they are computed once and looked up.
            with np.errstate(all="ignore"):
                products = (scales.reshape(-1, 1) * every_code).reshape(-1)
                table = products.astype(self.dtype)
                may_overflow = (np.isinf(table) & np.isfinite(products)).any()  # some codes are always NaN
            for row in range(0, stop - start, step):
                indices = bits(codes[row : row + step]) + table_starts
                if may_overflow:
                    round_into(target[row : row + step], products[indices], self.name)
                else:
                    np.take(bits(table), indices, out=bits(target[row : row + step]), mode="clip")


def in_whole_bands(matrix: Tensor, height: int, most: int) -> int:
    """Gives a whole number of bands of `height` rows, in `most` bytes or else in one band that is not much larger."""
    band = height * matrix.shape[1] * matrix.dtype.itemsize
    return max(band, most - most % band) if 0 < band <= max(most, 8 * BLOCK_BYTES) else most


def round_into(out: Array, values: Array, name: str) -> None:
    if compiled.cast(out, values):
        return
    with np.errstate(all="ignore"):
        if values.dtype == FLOAT64 and out.itemsize < 4:
            narrowed = np.empty(values.shape, FLOAT32)  # torch rounds twice, by way of float32
            round_into(narrowed, values, name)
            values = narrowed
        if values.dtype == BFLOAT16 and out.dtype == FLOAT32:
            np.left_shift(bits(values), 16, out=bits(out), dtype=np.uint32)
        elif values.itemsize == 2 and values.ndim:
            table = _table(values.dtype, out.dtype)
            for box in cover(values.shape, 0, values.size, _STEP):  # numpy widens each index to 8 bytes
                np.take(table, bits(values)[slices(*box)], out=bits(out)[slices(*box)], mode="wrap")
        else:
            np.copyto(out, values, casting="unsafe")
        widens = out.itemsize > values.itemsize or (values.dtype, out.dtype) == (FLOAT16, BFLOAT16)
        if not widens and has_infinity(out):
            lost = values[np.isinf(out) & np.isfinite(values)]
            if lost.size:
                raise ReloomError(
                    f"{name} holds {float(lost[0]):g}, which is beyond the range of {out.dtype.name}. "
                    "Choose a --dtype with a wider range."
                )


@cache
def _table(source: DType, target: DType) -> Array:
    """Gives the bits of every 16-bit value in `target`: a look-up is faster than numpy's conversion."""
    return bits(np.arange(1 << 16, dtype=np.uint16).view(source).astype(FLOAT32).astype(target))


def has_infinity(values: Array) -> bool:
    """Tells whether any value is infinite or NaN, found by two integer passes that numpy vectorises."""
    infinity = int(bits(np.array([np.inf], values.dtype))[0])
    sign = 1 << (8 * values.itemsize - 1)
    return bool(values.view(f"i{values.itemsize}").max() >= infinity or bits(values).max() >= sign | infinity)
