"""Spherical interpolation: each tensor moves along the arc between its two versions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from reloom.steps.combining.base import Group, Linear, Method
from reloom.tensor.combined import Place, blocks_at, places_in
from reloom.tensor.dtypes import FLOAT64, Array, DType
from reloom.tensor.memo import Memo

_PARALLEL = 0.9995  # Past this cosine the arc is taken for a line, as in mergekit.


@dataclass(frozen=True)
class _OnTheArc:
    linear: Memo[Linear]

    def __call__(self, blocks: Iterator[Array], place: Place, dtype: DType) -> Array:
        return self.linear()(blocks, place, dtype)


def _coefficients(group: Group, share: float) -> Linear:
    sums = np.zeros(3)
    with np.errstate(all="ignore"):
        for terms in group.values():
            for place in places_in(terms):
                a, b = (block.astype(FLOAT64) for block in blocks_at(terms, place))
                sums += (a * b).sum(), (a * a).sum(), (b * b).sum()
        cosine = sums[0] / (math.sqrt(sums[1] * sums[2]) or 1)
    if not abs(cosine) <= _PARALLEL:
        return Linear.mean([1 - share, share])
    angle = math.acos(cosine)
    return Linear(tuple(math.sin(part * angle) / math.sin(angle) for part in (1 - share, share)))


def _rules(group: Group, weights: Sequence[float]) -> dict[str, _OnTheArc]:
    return dict.fromkeys(group, _OnTheArc(Memo(partial(_coefficients, group, weights[1] / sum(weights)))))


SLERP = Method(summary="the spherical interpolation", rules=_rules, sources=2)
