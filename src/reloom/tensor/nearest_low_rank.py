"""The matrix of low rank that is nearest to the difference of two others, which are read a band at a time.

The method is block LOBPCG on the difference's Gram matrix. It holds a few times as much as the two factors.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reloom.tensor.combined import blocks_at, places_in
from reloom.tensor.dtypes import FLOAT32, FLOAT64, Array
from reloom.tensor.lazy import Tensor

_BAND = 1 << 20  # elements
_SPARE_DIRECTIONS = 8
_EXACT_UP_TO = 1024  # columns, whose whole Gram matrix is small
_MOST_PASSES = 40
_SETTLED = 1e-4  # A pass that gains less than this share of what is held, or of what is not, is the last.


class LowRank(NamedTuple):
    up: Array
    down: Array
    held: float  # the squared length of `up @ down`
    total: float  # that of the difference


def squared_distance(new: Tensor, old: Tensor) -> float:
    with np.errstate(all="ignore"):
        changes = (
            np.subtract(*blocks_at((new, old), place), dtype=FLOAT64) for place in places_in((new, old))
        )
        return sum(float(np.vdot(change, change)) for change in changes)


def nearest_low_rank(new: Tensor, old: Tensor, rank: int, total: float) -> LowRank:
    """`total` is their `squared_distance`, which must be finite and not zero."""
    columns, unit = new.shape[1], total**0.5

    def bands() -> Iterator[Array]:
        """They are scaled to a length of one in all, so that no square leaves float32's range."""
        for place in places_in((new, old), max(_BAND, columns)):
            yield np.subtract(*blocks_at((new, old), place), dtype=FLOAT32) / np.float32(unit)

    width = min(rank + _SPARE_DIRECTIONS, columns)
    if columns <= max(_EXACT_UP_TO, 3 * width):
        wide = (band.astype(FLOAT64) for band in bands())
        values, vectors = np.linalg.eigh(sum(band.T @ band for band in wide))
        best = vectors[:, ::-1]
    else:
        basis, best, held = (
            np.random.default_rng(0).standard_normal((columns, width)),
            np.empty((columns, 0)),
            0.0,
        )
        for _ in range(_MOST_PASSES):
            basis = np.linalg.qr(basis)[0]
            narrow = basis.astype(FLOAT32)
            image = np.zeros_like(basis)
            for band in bands():
                image += band.T @ (band @ narrow)
            values, vectors = np.linalg.eigh(basis.T @ image)
            vectors, before, held = vectors[:, : -width - 1 : -1], held, float(values[-rank:].sum())
            best, basis = basis @ vectors, np.hstack([basis @ vectors, image @ vectors, best])
            if before and held - before <= _SETTLED * max(min(held, 1 - held), 1e-3):
                break
    down = np.zeros((rank, columns), FLOAT32)
    down[:columns] = best[:, :rank].T
    up = np.concatenate([band @ down.T for band in bands()])
    lengths = np.linalg.norm(up.astype(FLOAT64), axis=0)
    # The two factors get the same length, which suits further training and narrow dtypes.
    balance = np.sqrt(np.where(lengths > 0, lengths * unit, 1.0))
    up, down = (up * (unit / balance)).astype(FLOAT32), (down * balance[:, None]).astype(FLOAT32)
    return LowRank(up, down, min(1.0, float(np.square(lengths).sum())) * total, total)
