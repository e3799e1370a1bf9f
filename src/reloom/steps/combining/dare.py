"""DARE (Yu et al., 2023): task arithmetic on a random share of each source's changes, scaled up for the rest."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reloom.steps.combining.base import Group, Method
from reloom.steps.combining.task_arithmetic import Added
from reloom.tensor.combined import Place
from reloom.tensor.dtypes import Array


@dataclass(frozen=True)
class _Dropped(Added):
    density: float
    seed: str

    def changes(self, changes: Iterator[Array], place: Place) -> Iterator[Array]:
        positions = place.positions().view(np.uint64)
        for source, change in enumerate(changes):
            key = int.from_bytes(hashlib.sha256(f"{self.seed} {source}".encode()).digest()[:8])
            yield change * (_random_bits(positions, key) <= int(self.density * 2**64) - 1)


def _random_bits(positions: Array, key: int) -> Array:
    """This is SplitMix64, which gives any place in its sequence directly. So every window draws the same."""
    state = positions * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> shift)) * np.uint64(factor)
    return np.asarray(state ^ (state >> 31))


def _rules(
    group: Group, weights: Sequence[float], density: float, scale: float, seed: int
) -> dict[str, Added]:
    return {role: _Dropped(tuple(weights), scale / density, density, f"{seed} {role}") for role in group}


DARE = Method(
    summary="the DARE merge",
    rules=_rules,
    options={"density": 0.5, "scale": 1.0, "seed": 0},
    against_base=True,
    normalises=False,
)
