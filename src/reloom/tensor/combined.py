"""One tensor from the same tensor of several models, block by block."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from reloom.errors import ReloomError
from reloom.tensor import compiled
from reloom.tensor.boxes import Shape, cover, dense_strides, slices
from reloom.tensor.computed import Rounded, cast, has_infinity, round_into
from reloom.tensor.dtypes import FLOAT32, FLOAT64, Array, DType
from reloom.tensor.lazy import BLOCK_BYTES, Tensor

STEP = 1 << 19  # With fewer elements, threads queue for the GIL.
_TRANSPOSED_STEP = 1 << 20  # Each block of a transposed matrix takes a little from every stored row.


class Place(NamedTuple):
    """Says where a block lies in its whole tensor."""

    whole: Shape
    starts: Shape
    sizes: Shape

    def positions(self) -> Array:
        """Gives each element's number in the whole tensor, in row-major order."""
        axes = np.ogrid[slices(self.starts, self.sizes)] if self.sizes else ()
        parts = (axis * stride for axis, stride in zip(axes, dense_strides(self.whole), strict=True))
        return np.asarray(sum(parts), np.int64)


class Rule(Protocol):
    def __call__(self, blocks: Iterator[Array], place: Place, dtype: DType) -> Array:
        """Combines a block of each term into one of `dtype`. It holds few at once, however many there are.

        A value depends only on the terms' values and its position, so that every window gives the same.
        """


@dataclass(frozen=True, slots=True)
class Combined(Rounded):
    terms: tuple[Tensor, ...]  # Each is whole.
    rule: Rule
    name: str
    labels: Sequence[str]  # They name the terms' models.
    starts: Shape

    @property
    def block_bytes(self) -> int:
        return 4 * BLOCK_BYTES if _step(self.terms) > STEP else BLOCK_BYTES

    @property
    def buffer_bytes(self) -> int:
        return 32 * min(self.size, STEP)  # A rule holds several blocks, some of them in float64.

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return replace(self, shape=sizes, starts=tuple(map(int.__add__, self.starts, starts)))

    def inputs(self) -> list[Tensor]:
        return [term.window(self.starts, self.shape) for term in self.terms]

    def fill(self, out: Array) -> None:
        wide = FLOAT64 if FLOAT64 in (self.dtype, *(term.dtype for term in self.terms)) else FLOAT32
        for starts, sizes in cover(self.shape, 0, self.size, _step(self.terms)):
            place = Place(self.terms[0].shape, tuple(map(int.__add__, self.starts, starts)), sizes)
            with np.errstate(all="ignore"):
                values = self.rule(blocks_at(self.terms, place), place, wide)
            if compiled.cast(target := out[slices(starts, sizes)] if self.shape else out, values):
                continue
            if has_infinity(values):
                self._mend(values, place)
            round_into(target, values, self.name)

    def _mend(self, values: Array, place: Place) -> None:
        """An infinity that all terms share, as in a mask, stays. Any other would spread into the result."""
        lost, blocks = ~np.isfinite(values), blocks_at(self.terms, place)
        first = next(blocks)[lost].astype(values.dtype)
        if not np.isinf(first).all() or not all((block[lost] == first).all() for block in blocks):
            require_finite(self.name, self.labels, self.terms)
            raise ReloomError(f"Merging takes {self.name} beyond the range of {values.dtype.name}.")
        values[lost] = first


def require_finite(name: str, labels: Sequence[str], terms: Sequence[Tensor]) -> None:
    for label, term in zip(labels, terms, strict=True):
        if any(map(has_infinity, term.blocks())):
            raise ReloomError(f"{name} of {label} holds NaN or infinity, which would spoil the result.")


def unrounded(tensor: Tensor, name: str) -> Tensor:
    """A merged adapter or a dequantised weight gives its values before they are rounded to its dtype."""
    leaves: list[Tensor] = []

    def note(leaf: Tensor) -> Tensor:
        leaves.append(leaf)
        return leaf

    tensor.map_leaves(note, tensor.dtype)
    is_due = tensor.dtype.itemsize < 4 and any(isinstance(leaf, Rounded) for leaf in leaves)
    return cast(tensor, FLOAT32, name) if is_due else tensor


def places_in(terms: Sequence[Tensor], step: int | None = None) -> Iterator[Place]:
    shape = terms[0].shape
    return (Place(shape, *box) for box in cover(shape, 0, terms[0].size, step or _step(terms)))


def blocks_at(terms: Iterable[Tensor], place: Place) -> Iterator[Array]:
    return (term.window(place.starts, place.sizes).read() for term in terms)


def _step(terms: Sequence[Tensor]) -> int:
    return _TRANSPOSED_STEP if any(term.is_transposed for term in terms) else STEP
