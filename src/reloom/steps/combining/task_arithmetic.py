"""Task arithmetic (Ilharco et al., 2022): the base, plus a weighted sum of what each source changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reloom.steps.combining.base import Group, Method
from reloom.tensor.combined import Place
from reloom.tensor.dtypes import FLOAT64, Array, DType


def changes_in(blocks: Iterator[Array], dtype: DType) -> tuple[Array, Iterator[Array]]:
    """Gives the base's block, and what each source added to it."""
    base = next(blocks).astype(dtype)
    return base, (block.astype(dtype) - base for block in blocks)


@dataclass(frozen=True)
class Added:
    weights: tuple[float, ...]
    scale: float

    def changes(self, changes: Iterator[Array], place: Place) -> Iterator[Array]:
        return changes

    def joined(self, changes: Iterator[Array]) -> Array:
        pairs = zip(changes, self.weights, strict=True)
        return np.asarray(sum(np.multiply(change, weight, dtype=FLOAT64) for change, weight in pairs))

    def __call__(self, blocks: Iterator[Array], place: Place, dtype: DType) -> Array:
        base, changes = changes_in(blocks, dtype)
        return np.asarray(base + self.scale * self.joined(self.changes(changes, place)), dtype)


def _rules(group: Group, weights: Sequence[float], scale: float) -> dict[str, Added]:
    return dict.fromkeys(group, Added(tuple(weights), scale))


TASK_ARITHMETIC = Method(
    summary="the task arithmetic", rules=_rules, options={"scale": 1.0}, against_base=True, normalises=False
)
