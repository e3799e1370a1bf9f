"""TIES (Yadav et al., 2023): keep each source's largest changes, elect a sign, and average the changes that have it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from reloom.steps.combining.base import Group, Method
from reloom.steps.combining.task_arithmetic import Added, changes_in
from reloom.tensor.combined import Place, blocks_at, places_in
from reloom.tensor.dtypes import FLOAT32, FLOAT64, Array, bits
from reloom.tensor.memo import Memo


class _Cut(NamedTuple):
    """Changes of a greater size are kept. Of those that have just this size, the earliest are."""

    size: int = 0
    last: int = 1 << 62  # the position in the group


@dataclass(frozen=True)
class _Elected(Added):
    cuts: Memo[list[_Cut]]
    offset: int  # of this role in its group

    def changes(self, changes: Iterator[Array], place: Place) -> Iterator[Array]:
        positions = place.positions() + self.offset
        for change, cut in zip(changes, self.cuts(), strict=True):
            sizes = _sizes(change)
            yield change * ((sizes > cut.size) | ((sizes == cut.size) & (positions <= cut.last)))

    def joined(self, changes: Iterator[Array]) -> Array:
        up = down = up_weight = down_weight = np.zeros(())
        for change, weight in zip(changes, self.weights, strict=True):
            change = np.multiply(change, weight, dtype=FLOAT64)
            up, up_weight = up + np.maximum(change, 0), up_weight + weight * (change > 0)
            down, down_weight = down + np.minimum(change, 0), down_weight + weight * (change < 0)
        rises = up + down >= 0
        divisor = np.where(rises, up_weight, down_weight)
        return np.asarray(np.where(rises, up, down) / np.where(divisor == 0, 1, divisor))


def _sizes(change: Array) -> Array:
    """Gives magnitudes as integers, which are in the same order."""
    return np.asarray(bits(np.asarray(change, FLOAT32)) & 0x7FFFFFFF)


def _all_sizes(group: Group, source: int) -> Iterator[Array]:
    for terms in group.values():
        wide = FLOAT64 if any(term.dtype == FLOAT64 for term in terms) else FLOAT32
        for place in places_in(terms):
            with np.errstate(all="ignore"):
                sizes = _sizes(next(changes_in(blocks_at((terms[0], terms[source]), place), wide)[1]))
            yield sizes.reshape(-1)


def _cut(group: Group, source: int, density: float) -> _Cut:
    """Finds the size exactly, in constant memory: one pass counts its upper 16 bits, and one its lower."""
    wanted, size = max(1, int(density * sum(terms[0].size for terms in group.values()))), 0
    for shift in (16, 0):
        counts = np.zeros(1 << 16, np.int64)
        for sizes in _all_sizes(group, source):
            digits = sizes >> 16 if shift else sizes[sizes >> 16 == size >> 16] & 0xFFFF
            counts += np.bincount(digits, minlength=1 << 16)
        digit = 0xFFFF - int(np.searchsorted(np.cumsum(counts[::-1]), wanted))
        wanted, size = wanted - int(counts[digit + 1 :].sum()), size | digit << shift
    if not size or wanted == counts[digit]:
        return _Cut(size)
    done = 0
    for sizes in _all_sizes(group, source):
        if wanted <= len(tied := np.flatnonzero(sizes == size)):
            return _Cut(size, done + int(tied[wanted - 1]))
        wanted, done = wanted - len(tied), done + len(sizes)
    return _Cut(size)


def _cuts(group: Group, count: int, density: float) -> list[_Cut]:
    return [_cut(group, source, density) if density < 1 else _Cut() for source in range(1, count + 1)]


def _rules(group: Group, weights: Sequence[float], density: float, scale: float) -> dict[str, Added]:
    cuts, offset, rules = Memo(partial(_cuts, group, len(weights), density)), 0, dict[str, Added]()
    for role, terms in group.items():
        rules[role] = _Elected(tuple(weights), scale, cuts, offset)
        offset += terms[0].size
    return rules


TIES = Method(
    summary="the TIES merge", rules=_rules, options={"density": 0.5, "scale": 1.0}, against_base=True
)
