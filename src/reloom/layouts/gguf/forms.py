"""What llama.cpp wants done to a packed tensor, beyond its name. Each form runs both ways."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from reloom.model.structure import Structure
from reloom.tensor.boxes import Shape
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import BFLOAT16, FLOAT32, FLOAT64, Array
from reloom.tensor.lazy import Tensor, concat
from reloom.tensor.regrouped import Regrouped


@dataclass(frozen=True)
class Form:
    store: Callable[[Tensor, Structure], Tensor]
    restore: Callable[[Tensor, Shape, Structure], Tensor]  # It is also given the shape before `store`.
    factor: Literal["up", "down"] | None = None  # Of an adapter's two, this one takes the same form.


@dataclass(frozen=True)
class Split:
    """One packed tensor that is stored as several."""

    names: Sequence[str]  # Each takes the place of the name by which the table has this split.
    cut: Callable[[Tensor, Structure], Sequence[Tensor]]
    join: Callable[[Sequence[Tensor]], Tensor]


def joined(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """A file may give each part a type of its own."""
    is_mixed = len({part.dtype for part in parts}) > 1
    return concat([cast(part, FLOAT32, "") for part in parts] if is_mixed else parts, axis)


def shaped(shape: Callable[[Shape, Structure], Shape]) -> Form:
    return Form(
        lambda tensor, structure: tensor.reshape(shape(tensor.shape, structure)),
        lambda tensor, original, structure: tensor.reshape(original),
    )


SQUEEZED = shaped(lambda shape, structure: tuple(size for size in shape if size > 1) or (1,))


def regrouped(axis: int, sizes: Callable[[int, Structure], tuple[int, int, int, int]]) -> Form:
    """`sizes` takes the axis's length. Its last indices, seen as [count, a, b, run], become [count, b, a, run]."""

    def apply(tensor: Tensor, structure: Structure, is_undone: bool) -> Tensor:
        count, a, b, run = sizes(length := tensor.shape[axis], structure)
        if 1 in (a, b):
            return tensor
        a, b = (b, a) if is_undone else (a, b)
        kept, moved = tensor.split([length - count * a * b * run, count * a * b * run], axis)
        if axis == 0 and count == 1:  # Any window would need all of the rows, so each run is a tile.
            runs = moved.chunk(a * b)
            moved = concat([run for first in range(b) for run in runs[first::b]])
        else:
            moved = Regrouped(moved.shape, moved.dtype, moved, axis, (a, b, run))
        return concat([kept, moved], axis)

    return Form(
        lambda tensor, structure: apply(tensor, structure, is_undone=False),
        lambda tensor, shape, structure: apply(tensor, structure, is_undone=True),
        "down" if axis else "up",
    )


@dataclass(frozen=True, slots=True)
class Mapped(Tensor):
    """A function of each value of a small tensor, computed in float64."""

    source: Tensor
    function: Callable[[Array], Array]

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return replace(self, shape=sizes, source=self.source.window(starts, sizes))

    def fill(self, out: Array) -> None:
        with np.errstate(all="ignore"):
            out[...] = self.function(self.source.read().astype(FLOAT64))


def _decay(logarithm: Array) -> Array:
    return -np.exp(logarithm)


def _logarithm(decay: Array) -> Array:
    """Many float32 values have one decay. If a bfloat16 is among them, to the last bit but one, it was the source."""
    exact = np.log(-decay)
    short = exact.astype(BFLOAT16).astype(FLOAT64)
    return np.where(np.abs(_decay(short) - decay) <= -decay * np.finfo(FLOAT32).eps, short, exact)


DECAY = Form(
    lambda tensor, structure: Mapped(tensor.shape, FLOAT32, tensor, _decay),
    lambda tensor, shape, structure: Mapped(tensor.shape, FLOAT32, tensor, _logarithm),
)
