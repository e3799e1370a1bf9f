"""Q4_K, Q5_K and Q6_K, which the `gguf` package cannot make.

The formats and the search for scales are ggml's (MIT licence, the ggml authors). The bytes must equal ggml's, so all
is in float32, and a group's values lie along the first axis, over which NumPy adds in order.
native/k_quants/k_quants.c does the same many times faster.
"""

from collections.abc import Callable
from ctypes import CDLL, c_int64, c_void_p
from functools import cache, partial

import numpy as np

from reloom.native.library import small_library
from reloom.tensor.dtypes import BYTE, FLOAT16, FLOAT32, Array

BLOCK = 256
_STEP = 256  # blocks; the temporaries of one step fit in a core's cache
_TENTH, _NOTHING = np.float32(0.1), np.float32(1e-15)


@cache
def compiled() -> CDLL | None:
    return small_library("k_quants")


def quantise(kind: str, values: Array, block_bytes: int) -> Array:
    """Gives the bytes of each block of 256 of these float32 values."""
    blocks = np.ascontiguousarray(values, FLOAT32).reshape(-1, BLOCK)
    out = np.empty((len(blocks), block_bytes), BYTE)
    if library := compiled():
        function = getattr(library, f"reloom_{kind.lower()}")  # ctypes releases the GIL while it runs.
        function(c_void_p(blocks.ctypes.data), c_void_p(out.ctypes.data), c_int64(len(blocks)))
        return out
    with np.errstate(all="ignore"):
        for first in range(0, len(blocks), _STEP):
            out[first : first + _STEP] = IN_NUMPY[kind](blocks[first : first + _STEP])
    return out


def _nearest(x: Array) -> Array:
    """Adding 1.5 x 2^23 leaves the nearest integer in the low bits. Past 2^22 it is wrong just as ggml's is."""
    whole: Array = ((x + np.float32(12582912)).view(np.int32) & 0x7FFFFF) - 0x400000
    return whole


def _levels(x: Array, low: int, high: int) -> Array:
    return _nearest(x).clip(low, high).astype(FLOAT32)


def _fit_lines(x: Array, top: int, first_step: float, steps: int) -> tuple[Array, Array, Array]:
    """Gives each group's scale, offset and levels, from the best of some ranges around its own."""
    weights = np.sqrt((x * x).sum(0) / 32) + np.abs(x)
    sum_w, sum_x, low, high = weights.sum(0), (weights * x).sum(0), x.min(0), x.max(0)
    best_offset = np.where(low > 0, 0, low)
    is_flat, inverse = high == best_offset, top / (high - best_offset)

    def error_of(levels: Array, scale: Array, offset: Array) -> Array:
        error: Array = (weights * np.square(scale * levels + offset - x)).sum(0)
        return error

    best_scale, best_levels = 1 / inverse, _levels(inverse * (x - best_offset), 0, top)
    least = error_of(best_levels, best_scale, best_offset)
    for step in range(steps + 1):
        inverse = (first_step + _TENTH * step + top) / (high - best_offset)
        levels = _levels(inverse * (x - best_offset), 0, top)
        weighted = weights * levels
        sum_l, sum_ll, sum_xl = weighted.sum(0), (weighted * levels).sum(0), (weighted * x).sum(0)
        determinant = sum_w * sum_ll - sum_l * sum_l
        scale = (sum_w * sum_xl - sum_x * sum_l) / determinant
        offset = (sum_ll * sum_x - sum_l * sum_xl) / determinant
        scale, offset = np.where(offset > 0, sum_xl / sum_ll, scale), np.where(offset > 0, 0, offset)
        error = error_of(levels, scale, offset)
        wins = (determinant > 0) & (error < least) & ~is_flat
        for best, own in (least, error), (best_scale, scale), (best_offset, offset), (best_levels, levels):
            np.copyto(best, own, where=wins)
    return np.where(is_flat, 0, best_scale), best_offset, np.where(is_flat, 0, best_levels)


def _six_bits(x: Array) -> tuple[Array, Array]:
    """Gives six bits for each group of each block, and the float16 that they multiply."""
    x = x.reshape(-1, 8)
    most = np.where(x > 0, x, 0).max(1, keepdims=True)
    return np.minimum(_nearest(np.where(most > 0, 63 / most, 0) * x).astype(BYTE), 63), (most / 63).astype(
        FLOAT16
    )


def _with_offsets(blocks: Array, top: int, first_step: float, steps: int) -> Array:
    x = np.ascontiguousarray(blocks.reshape(-1, 32).T)
    scale, offset, levels = _fit_lines(x, top, first_step, steps)
    (scales, scale_unit), (offsets, offset_unit) = _six_bits(scale), _six_bits(-offset)
    scale, offset = (
        (scale_unit.astype(FLOAT32) * scales).ravel(),
        (offset_unit.astype(FLOAT32) * offsets).ravel(),
    )
    levels = np.where(scale == 0, levels, _levels((x + offset) / scale, 0, top)).astype(BYTE)
    levels = levels.T.reshape(-1, 8, 32)
    parts = [
        scale_unit.view(BYTE),
        offset_unit.view(BYTE),
        scales[:, :4] | scales[:, 4:] >> 4 << 6,
        offsets[:, :4] | offsets[:, 4:] >> 4 << 6,
        scales[:, 4:] & 15 | offsets[:, 4:] << 4,
        *([np.packbits(levels >> 4, axis=1, bitorder="little")] if top == 31 else []),
        levels[:, ::2] & 15 | levels[:, 1::2] << 4,
    ]
    return np.hstack([part.reshape(len(blocks), -1) for part in parts])


def _peaks(x: Array) -> Array:
    """Gives the first value of the greatest magnitude in each column."""
    peaks: Array = np.take_along_axis(x, np.abs(np.nan_to_num(x)).argmax(0)[None], 0)[0]
    return peaks


def _fit_slopes(x: Array) -> tuple[Array, Array]:
    """Gives each group's scale, and its levels from -32 to 31."""
    peak, weights = _peaks(x), x * x
    weighted, best_levels = weights * x, np.empty_like(x)
    best_scale, merit = np.zeros_like(peak), np.zeros_like(peak)
    for step in (0, *range(-9, 0), *range(1, 10)):
        levels = _levels(-(32 + _TENTH * step) / peak * x, -32, 31)
        sum_xl, sum_ll = (weighted * levels).sum(0), (weights * levels * levels).sum(0)
        wins = (sum_ll > 0) & (sum_xl * sum_xl > merit * sum_ll) if step else True
        scale = np.where(sum_ll != 0, sum_xl / sum_ll, 0)
        for best, own in (best_scale, scale), (merit, scale * sum_xl), (best_levels, levels):
            np.copyto(best, own, where=wins)
    is_empty = np.abs(peak) < _NOTHING
    return np.where(is_empty, 0, best_scale), np.where(is_empty, -32, best_levels)


def _without_offsets(blocks: Array) -> Array:
    x = np.ascontiguousarray(blocks.reshape(-1, 16).T)
    scale, levels = _fit_slopes(x)
    peak = _peaks(scale.reshape(-1, 16).T)[:, None]
    inverse = -128 / peak
    unit = (1 / inverse).astype(FLOAT16)
    scales = np.minimum(_nearest(inverse * scale.reshape(-1, 16)), 127).astype(np.int8)
    scale = (unit.astype(FLOAT32) * scales).ravel()
    levels = (np.where(scale == 0, levels, _levels(x / scale, -32, 31)) + 32).astype(BYTE)
    levels = levels.T.reshape(-1, 2, 4, 32)
    upper = np.bitwise_or.reduce(levels >> 4 << np.arange(0, 8, 2, dtype=BYTE)[:, None], axis=2)
    parts = [levels[:, :, :2] & 15 | levels[:, :, 2:] << 4, upper, scales.view(BYTE), unit.view(BYTE)]
    return np.where(np.abs(peak) < _NOTHING, 0, np.hstack([part.reshape(len(blocks), -1) for part in parts]))


IN_NUMPY: dict[str, Callable[[Array], Array]] = {
    "Q4_K": partial(_with_offsets, top=15, first_step=-1.0, steps=20),
    "Q5_K": partial(_with_offsets, top=31, first_step=-0.5, steps=15),
    "Q6_K": _without_offsets,
}
