"""A weighted sum of blocks, taken in float64."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from reloom.tensor import compiled
from reloom.tensor.dtypes import FLOAT32, FLOAT64, Array, DType

_AT_ONCE = 4  # terms


def weighted_sum(blocks: Iterator[Array], weights: Sequence[float], scale: float, dtype: DType) -> Array:
    """Weights are rounded to float32. Their products are then exact, so every CPU gives the same bits."""
    rounded, total = np.array(weights, FLOAT32).tolist(), None
    for first in range(0, len(rounded), _AT_ONCE):
        terms, own = list(islice(blocks, _AT_ONCE)), rounded[first : first + _AT_ONCE]
        ends = first + _AT_ONCE >= len(rounded) and dtype == FLOAT32
        if compiled.weighted_sum(
            out := np.empty(terms[0].shape, FLOAT32 if ends else FLOAT64), total, terms, own, scale
        ):
            if ends:
                return out
            total = out
            continue
        for term, weight in zip(terms, own, strict=True):
            product = np.multiply(term, weight, dtype=FLOAT64)
            total = product if total is None else total + product
    assert total is not None
    return np.asarray(total * scale, dtype)
