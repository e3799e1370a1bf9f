"""What a method of merging is."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from reloom.tensor.combined import Place, Rule
from reloom.tensor.dtypes import FLOAT32, Array, DType
from reloom.tensor.lazy import Tensor
from reloom.tensor.sums import weighted_sum

# These are the roles that transformers holds as one tensor, each with its terms. A base's term comes first.
Group: TypeAlias = Mapping[str, Sequence[Tensor]]


@dataclass(frozen=True, kw_only=True)
class Method:
    summary: str
    rules: Callable[..., Mapping[str, Rule]]  # It takes a group, the weights, and `options` as keywords.
    options: Mapping[str, float] = field(default_factory=dict)  # with their defaults
    against_base: bool = False
    sources: int | None = None  # It takes exactly so many.
    normalises: bool = True  # It divides by the sum of the weights.


@dataclass(frozen=True)
class Linear:
    weights: tuple[float, ...]
    scale: float = 1.0

    @classmethod
    def mean(cls, weights: Sequence[float]) -> "Linear":
        """It divides by the weights as they are rounded, so that a value that no source changed stays as it is."""
        rounded = np.array(weights, FLOAT32).tolist()
        return cls(tuple(rounded), 1 / sum(rounded))

    def __call__(self, blocks: Iterator[Array], place: Place, dtype: DType) -> Array:
        return weighted_sum(blocks, self.weights, self.scale, dtype)
