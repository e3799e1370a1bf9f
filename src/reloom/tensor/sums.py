"""A weighted sum of blocks, taken in float64."""

from collections.abc import Iterator, Sequence

import numpy as np

from reloom.tensor.dtypes import FLOAT32, FLOAT64, Array, DType


def weighted_sum(blocks: Iterator[Array], weights: Sequence[float], scale: float, dtype: DType) -> Array:
    """Weights are rounded to float32. Their products are then exact, so every CPU gives the same bits."""
    total: Array | None = None
    for block, weight in zip(blocks, np.array(weights, FLOAT32).tolist(), strict=True):
        term = np.multiply(block, weight, dtype=FLOAT64)
        total = term if total is None else total + term
    assert total is not None
    return np.asarray(total * scale, dtype)
