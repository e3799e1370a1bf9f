"""The compiled forms of casts, sums, quantised codes and transposes, which run without the GIL.

Each returns False if the library, the dtypes or the strides do not suit it, or if a value is not finite. Its
caller then takes the NumPy form, which gives the same bits.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, Array

_KINDS = {FLOAT32: 0, BFLOAT16: 1, FLOAT16: 2}
_LANES = 8
_WORTH_A_CALL = 1 << 10  # elements


class _Matrix(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("start", "kind", "stride", "width", "skip")]


class Scales(NamedTuple):
    """Each serves `width` columns, less `skip` for the first. There is one row for all rows, or one for each."""

    values: Array
    width: int
    skip: int = 0


@cache
def library() -> ctypes.CDLL | None:
    from reloom.native.library import small_library

    return small_library("values")


def cast(out: Array, values: Array) -> bool:
    return _are_floats(out, values) and _run("reloom_cast", [out, values])


def add(out: Array, sums: Array, values: Array) -> bool:
    return sums.dtype == FLOAT32 and _are_floats(out, values) and _run("reloom_add", [out, sums, values])


def from_fp8(out: Array, codes: Array, scales: Scales) -> bool:
    return codes.dtype == FLOAT8_E4M3 and _are_floats(out) and _run("reloom_from_fp8", [out, codes], scales)


def to_fp8(out: Array, values: Array, scales: Scales, squares: Array) -> bool:
    """The values must be finite. It adds the squared lengths of the error and of the values to `squares`."""
    is_suited = out.itemsize == 1 and _are_floats(values)
    return is_suited and _run("reloom_to_fp8", [out, values], scales, ctypes.c_void_p(squares.ctypes.data))


def are_same_and_finite(one: Array, other: Array) -> bool:
    is_suited = _are_floats(one) and (one.dtype, one.shape) == (other.dtype, other.shape)
    if not (is_suited and one.flags.c_contiguous and other.flags.c_contiguous and (kernels := library())):
        return False
    return bool(
        kernels.reloom_compare(*map(ctypes.byref, map(_matrix, (one, other))), ctypes.c_int64(one.nbytes))
    )


def peaks(out: Array, values: Array, width: int) -> bool:
    """Finds the greatest magnitude in each `width` columns: of each row, or of all if `out` has one row."""
    is_suited = _are_floats(values) and values.size >= _WORTH_A_CALL and values.strides[1] == values.itemsize
    if not (is_suited and (kernels := library())):
        return False
    found = _Matrix(out.ctypes.data, 0, out.strides[0], width)
    sizes = map(ctypes.c_int64, (len(values) // len(out), *values.shape))
    return bool(kernels.reloom_peaks(ctypes.byref(found), ctypes.byref(_matrix(values)), *sizes))


def to_nibbles(out: Array, values: Array, scales: Scales, squares: Array, *, is_float: bool) -> bool:
    """Packs FP4, or INT4 plus 8, which the values must fit. It adds to `squares` as `to_fp8` does."""
    codes = _nibbles(out, values, scales, is_float)
    total = ctypes.c_void_p(squares.ctypes.data)
    return bool(codes) and _call("reloom_to_nibbles", [codes, _matrix(values)], values.shape, scales, total)


def from_nibbles(out: Array, packed: Array, scales: Scales, *, is_float: bool) -> bool:
    codes = _nibbles(packed, out, scales, is_float)
    return bool(codes) and _call("reloom_from_nibbles", [_matrix(out), codes], out.shape, scales)


def _nibbles(packed: Array, values: Array, scales: Scales, is_float: bool) -> _Matrix | None:
    if not _are_floats(values) or any(each.strides[1] != each.itemsize for each in (packed, values)):
        return None
    if any(count % _LANES for count in (values.shape[1], scales.width, scales.skip)):
        return None
    fits = (len(packed), 2 * packed.shape[1] * packed.itemsize) == values.shape
    return _Matrix(packed.ctypes.data, is_float, packed.strides[0]) if fits else None


def transpose(out: Array, values: Array) -> bool:
    if values.itemsize not in (2, 4) or values.size < _WORTH_A_CALL or not (kernels := library()):
        return False
    if out.shape != values.shape[::-1] or {out.strides[1], values.strides[1], out.itemsize} != {
        values.itemsize
    }:
        return False
    pair = (ctypes.byref(_Matrix(a.ctypes.data, a.itemsize == 2, a.strides[0])) for a in (out, values))
    return bool(kernels.reloom_transpose(*pair, *map(ctypes.c_int64, values.shape)))


def read_rows(out: Array, descriptor: int, offset: int, step: int) -> bool:
    """Reads each row of `out` from an open file, in which they start `step` bytes apart."""
    if out.strides[1] != out.itemsize or not (kernels := library()):
        return False
    sizes = map(ctypes.c_int64, (offset, step, len(out), out.shape[1] * out.itemsize))
    return bool(kernels.reloom_read_rows(ctypes.byref(_matrix(out)), descriptor, *sizes))


def weighted_sum(
    out: Array, before: Array | None, terms: Sequence[Array], weights: Sequence[float], scale: float
) -> bool:
    """Adds weighted terms to `before`. A float64 `out` gets the sums, and a float32 one gets them times `scale`."""
    if not (_are_floats(*terms) and out.size >= _WORTH_A_CALL and (kernels := library())):
        return False
    if not all(each.flags.c_contiguous and each.shape == out.shape for each in (out, *terms)):
        return False
    if len({term.dtype for term in terms}) > 1:
        terms = [term.astype(FLOAT32, copy=False) for term in terms]
    ends = (out if out.dtype == FLOAT32 else None, None if out.dtype == FLOAT32 else out, before)
    return bool(
        kernels.reloom_weighted_sum(
            *(ctypes.c_void_p(None if each is None else each.ctypes.data) for each in ends),
            (_Matrix * len(terms))(*(_Matrix(term.ctypes.data, _KINDS[term.dtype]) for term in terms)),
            (ctypes.c_double * len(terms))(*weights),
            ctypes.c_int64(len(terms)),
            ctypes.c_double(scale),
            ctypes.c_int64(out.size),
        )
    )


def _are_floats(*arrays: Array) -> bool:
    return all(array.dtype in _KINDS for array in arrays)


def _run(name: str, arrays: Sequence[Array], scales: Scales | None = None, *more: object) -> bool:
    shape = arrays[0].shape
    if arrays[0].size < _WORTH_A_CALL or any(array.shape != shape for array in arrays):
        return False
    if len(shape) != 2:
        if scales or not all(array.flags.c_contiguous for array in arrays):
            return False
        arrays, shape = [array.reshape(1, -1) for array in arrays], (1, arrays[0].size)
    if any(array.strides[1] != array.itemsize for array in arrays):
        return False
    return _call(name, list(map(_matrix, arrays)), shape, scales, *more)


def _matrix(array: Array) -> _Matrix:
    return _Matrix(array.ctypes.data, _KINDS.get(array.dtype, 0), array.strides[0])


def _call(name: str, matrices: list[Any], shape: Shape, scales: Scales | None, *more: object) -> bool:
    if not (kernels := library()):
        return False
    if scales:
        groups = -(-(scales.skip + shape[1]) // scales.width)
        table = np.broadcast_to(np.ascontiguousarray(scales.values, FLOAT32), (shape[0], groups))
        if scales.skip >= scales.width or (groups > 1 and table.strides[1] != table.itemsize):
            return False
        matrices.append(_Matrix(table.ctypes.data, 0, table.strides[0], scales.width, scales.skip))
    return bool(getattr(kernels, name)(*map(ctypes.byref, matrices), *more, *map(ctypes.c_int64, shape)))
