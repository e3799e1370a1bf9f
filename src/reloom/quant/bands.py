"""A quantised matrix that is decoded a band of whole rows at a time."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from reloom.tensor.boxes import Shape
from reloom.tensor.computed import Rounded, round_into
from reloom.tensor.dtypes import Array
from reloom.tensor.lazy import BLOCK_BYTES, Tensor

_BAND = 1 << 18  # values


@dataclass(frozen=True, slots=True)
class InBands(Rounded):
    """A window on such a matrix. A format says what holds some rows, and how to decode that."""

    height: ClassVar[int] = 1  # A band starts at a multiple of this.

    name: str
    whole: Shape
    starts: Shape = field(default=(0, 0), kw_only=True)

    def stored_rows(self, top: int, bottom: int) -> list[Tensor]:
        raise NotImplementedError

    def decoded(self, top: int, bottom: int, *stored: Array) -> Array:
        """Gives the rows in float32."""
        raise NotImplementedError

    @property
    def block_bytes(self) -> int:
        return 4 * BLOCK_BYTES

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return replace(self, shape=sizes, starts=(self.starts[0] + starts[0], self.starts[1] + starts[1]))

    def _rows(self) -> tuple[int, int]:
        first, last = self.starts[0], self.starts[0] + self.shape[0]
        return first - first % self.height, min(last + -last % self.height, self.whole[0])

    def inputs(self) -> list[Tensor]:
        return self.stored_rows(*self._rows())

    def fill(self, out: Array) -> None:
        (first, left), (upper, lower) = self.starts, self._rows()
        step = max(1, _BAND // self.whole[1] // self.height) * self.height
        for top in range(upper, lower, step):
            bottom = min(top + step, lower)
            with np.errstate(all="ignore"):
                values = self.decoded(top, bottom, *(part.read() for part in self.stored_rows(top, bottom)))
            values = values[max(first - top, 0) : first + len(out) - top, left : left + self.shape[1]]
            round_into(out[max(top - first, 0) :][: len(values)], values, self.name)
