"""Tensors whose rows take turns, as views of constant size: a plan must not grow with the number of turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import Array, DType, bits
from reloom.tensor.lazy import BLOCK_BYTES, Change, Tensor, Transposed, concat

_FEW_TURNS = 16  # up to this many, plain tiles are as small and need no work when they are read
_LONG_RUN_BYTES = 32 << 10  # from here on, a run is read by itself


def weave(parts: Sequence[Tensor], turns: int) -> Tensor:
    """In each of `turns` turns, it takes an equal share of the rows of each part."""
    if turns == 1 or len(parts) == 1:
        return concat(parts)
    if turns <= _FEW_TURNS:
        return concat(
            [run for turn in zip(*(part.chunk(turns) for part in parts), strict=True) for run in turn]
        )
    runs = tuple(part.shape[0] // turns for part in parts)
    if whole := _picked_from(parts, runs):
        return whole
    return Woven((turns * sum(runs), *parts[0].shape[1:]), parts[0].dtype, tuple(parts), runs)


def unweave(tensor: Tensor, rows: Sequence[int], turns: int) -> list[Tensor]:
    """Gives the parts, of so many rows each, that `weave` made `tensor` from."""
    runs = [count // turns for count in rows]
    if turns <= _FEW_TURNS or len(rows) == 1:
        pieces = tensor.split(rows if len(rows) == 1 else runs * turns)
        return [concat(pieces[index :: len(rows)]) for index in range(len(rows))]
    firsts = [0, *accumulate(runs)]
    return [pick(tensor, 0, firsts[-1], first, run) for first, run in zip(firsts, runs, strict=False)]


def paired(tensor: Tensor, heads: int, *, into_pairs: bool) -> Tensor:
    """Makes neighbours of the rows that transformers rotates together, one from each half of a head, or undoes that."""
    half = tensor.shape[0] // 2
    apart, together = (heads, half) if into_pairs else (half, heads)
    return weave(unweave(tensor, [half, half], apart), together)


def pick(tensor: Tensor, axis: int, period: int, first: int, run: int) -> Tensor:
    """Of each `period` indices along `axis`, it takes `run` from the `first` on."""
    if isinstance(tensor, Transposed):  # so that only what is picked is transposed
        return pick(tensor.matrix, 1 - axis, period, first, run).transpose()
    if not axis and (own := tensor.with_rows(lambda rows: pick(rows, 0, period, first, run))):
        return own
    shape = (*tensor.shape[:axis], tensor.shape[axis] // period * run, *tensor.shape[axis + 1 :])
    return Picked(shape, tensor.dtype, tensor, axis, period, first, run)


def _picked_from(parts: Sequence[Tensor], runs: Shape) -> Tensor | None:
    """Gives the tensor of which `parts` are exactly the turns, if there is one."""
    if all(isinstance(part, Transposed) for part in parts):
        whole = _picked_along([part.transpose() for part in parts], runs, 1)
        return whole and whole.transpose()
    return _picked_along(parts, runs, 0)


def _picked_along(parts: Sequence[Tensor], runs: Shape, axis: int) -> Tensor | None:
    if not isinstance(parts[0], Picked):
        return None
    whole, firsts = parts[0].source, [0, *accumulate(runs)]
    turns = (pick(whole, axis, firsts[-1], first, run) for first, run in zip(firsts, runs, strict=False))
    return whole if all(part == turn for part, turn in zip(parts, turns, strict=True)) else None


@dataclass(frozen=True, slots=True)
class Picked(Tensor):
    source: Tensor  # whole periods along `axis`
    axis: int
    period: int
    first: int
    run: int
    skip: int = 0  # picked indices that come before this window; fewer than `run`

    @property
    def block_bytes(self) -> int:
        return self.source.block_bytes

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        axis = self.axis
        turn, skip = divmod(self.skip + starts[axis], self.run)
        if skip + sizes[axis] <= self.run:
            return self.source.window(_put(starts, axis, turn * self.period + self.first + skip), sizes)
        length = -(-(skip + sizes[axis]) // self.run) * self.period
        source = self.source.window(_put(starts, axis, turn * self.period), _put(sizes, axis, length))
        return Picked(sizes, self.dtype, source, axis, self.period, self.first, self.run, skip)

    def map_leaves(self, change: Change, dtype: DType) -> Tensor:
        source = self.source.map_leaves(change, dtype)
        return Picked(self.shape, dtype, source, self.axis, self.period, self.first, self.run, self.skip)

    def inputs(self) -> list[Tensor]:
        return [self._as_tiles()] if self._has_long_runs else [self.source]

    @property
    def _has_long_runs(self) -> bool:
        return not self.axis and self.run * self.nbytes // self.shape[0] >= _LONG_RUN_BYTES

    def _as_tiles(self) -> Tensor:
        starts = range(self.first, self.source.shape[0], self.period)
        whole = concat([self.source.narrow(0, start, start + self.run) for start in starts])
        return whole.narrow(0, self.skip, self.skip + self.shape[0])

    def fill(self, out: Array) -> None:
        if self._has_long_runs:
            return self._as_tiles().fill(out)
        rows = self.shape[0]
        step = max(1, rows * BLOCK_BYTES // self.source.nbytes)
        for top in range(0, rows, step):
            band = self.narrow(0, top, min(rows, top + step))
            if isinstance(band, Picked):
                bits(out[top : top + step])[...] = band._values()
            else:
                band.fill(out[top : top + step])
        return None

    def _values(self) -> Array:
        values, before = bits(self.source.read()), (slice(None),) * self.axis
        if self.run == 1:
            return values[(*before, slice(self.first, None, self.period))]
        turns, within = np.divmod(np.arange(self.skip, self.skip + self.shape[self.axis]), self.run)
        return np.asarray(values.take(turns * self.period + self.first + within, self.axis))


@dataclass(frozen=True, slots=True)
class Woven(Tensor):
    parts: tuple[Tensor, ...]  # whole turns of each
    runs_of: Shape  # the rows that each part gives in a turn
    skip: int = 0  # rows that come before this window; fewer than a turn's

    @property
    def block_bytes(self) -> int:
        return max(part.block_bytes for part in self.parts)

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        period = sum(self.runs_of)
        turn, skip = divmod(self.skip + starts[0], period)
        turns = -(-(skip + sizes[0]) // period)
        parts = tuple(
            part.window((turn * run, *starts[1:]), (turns * run, *sizes[1:]))
            for part, run in zip(self.parts, self.runs_of, strict=True)
        )
        return Woven(sizes, self.dtype, parts, self.runs_of, skip)

    def map_leaves(self, change: Change, dtype: DType) -> Tensor:
        parts = tuple(part.map_leaves(change, dtype) for part in self.parts)
        return Woven(self.shape, dtype, parts, self.runs_of, self.skip)

    def inputs(self) -> list[Tensor]:
        return [part for part, _ in self._wanted()]

    def _wanted(self) -> Iterator[tuple[Tensor, Any]]:
        """Gives the rows of each part that this window shows, and where they go."""
        period = sum(self.runs_of)
        for part, run, first in zip(
            self.parts, self.runs_of, accumulate(self.runs_of, initial=0), strict=False
        ):
            turns, within = np.divmod(np.arange(part.shape[0]), run)
            rows = turns * period + first + within - self.skip
            start, stop = map(int, np.searchsorted(rows, (0, self.shape[0])))
            if start < stop:
                where = slice(int(rows[start]), None, period) if run == 1 else rows[start:stop]
                yield part.narrow(0, start, stop), where

    def fill(self, out: Array) -> None:
        if max(self.runs_of) * self.nbytes // self.shape[0] >= _LONG_RUN_BYTES:
            turns = self.parts[0].shape[0] // self.runs_of[0]
            runs = zip(*(part.chunk(turns) for part in self.parts), strict=True)
            whole = concat([run for turn in runs for run in turn])
            return whole.narrow(0, self.skip, self.skip + self.shape[0]).fill(out)
        for part, where in self._wanted():
            if isinstance(where, slice):
                part.fill(out[where])
            else:
                bits(out)[where] = bits(part.read())
        return None


def _put(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
