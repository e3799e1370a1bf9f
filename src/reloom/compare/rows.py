"""Finds out whether two stacks of rows are the same but for their order."""

from collections.abc import Sequence

import numpy as np

from reloom.errors import ReloomError
from reloom.tensor.computed import affine
from reloom.tensor.dtypes import FLOATS, Array, DType, bits
from reloom.tensor.lazy import Tensor

_MAX_ROWS = 1 << 19  # a key is kept for each
_GLANCE = 4  # leading columns, which settle nearly every case


def row_order(a: Sequence[Tensor], b: Sequence[Tensor]) -> Array | None:
    """For each row of `b`'s tensors laid end to end, it gives the row of `a`'s that it repeats, or None."""
    tensors = [*a, *b]
    if not all(len(t.shape) in (1, 2) and t.size and t.dtype in FLOATS for t in tensors):
        return None
    if not sum(t.shape[0] for t in a) == sum(t.shape[0] for t in b) <= _MAX_ROWS:
        return None
    narrowest = min(t.dtype.itemsize for t in tensors)
    for dtype in {t.dtype for t in tensors if t.dtype.itemsize == narrowest}:
        try:
            if _order(a, b, dtype, _GLANCE) is not None:
                return _order(a, b, dtype, None)
        except ReloomError:  # a value is beyond the range of this dtype
            continue
    return None


def _order(a: Sequence[Tensor], b: Sequence[Tensor], dtype: DType, columns: int | None) -> Array | None:
    left, right = (np.concatenate([_keys(t, dtype, columns) for t in side]) for side in (a, b))
    by_left, by_right = left.argsort(kind="stable"), right.argsort(kind="stable")
    if not np.array_equal(left[by_left], right[by_right]):
        return None
    order = np.empty_like(by_left)
    order[by_right] = by_left
    return order


def _keys(tensor: Tensor, dtype: DType, columns: int | None) -> Array:
    """Gives a 64-bit hash of each row's leading `columns`."""
    matrix = tensor if len(tensor.shape) == 2 else tensor.reshape((tensor.size, 1))
    rows, width = matrix.shape[0], min(columns or matrix.shape[1], matrix.shape[1])
    matrix = matrix.narrow(1, 0, width)
    if matrix.dtype != dtype:
        matrix = affine(matrix, "", dtype=dtype)
    weights = np.random.default_rng(0).integers(1 << 64, size=width, dtype=np.uint64) | 1
    step = max(1, matrix.block_bytes // 8 // width)
    keys = []
    for top in range(0, rows, step):
        values = bits(matrix.narrow(0, top, min(top + step, rows)).read()).astype(np.uint64)
        keys.append(values @ weights)
    return np.concatenate(keys)
