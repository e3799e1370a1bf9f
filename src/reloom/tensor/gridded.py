"""A tensor that is stored in equal cells. A view of it has a constant size, however many cells there are."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from reloom.tensor.boxes import Shape, slices
from reloom.tensor.dtypes import Array, DType
from reloom.tensor.lazy import Tensor


class Grid(ABC):
    is_costly = False  # Asking for a cell already does the work of reading it.

    def __init__(self, shape: Shape, dtype: DType, cell: Shape) -> None:
        self.shape, self.dtype, self.cell = shape, dtype, cell

    @abstractmethod
    def at(self, index: Shape) -> Tensor:
        """Gives one cell. At the far edges it may reach past `shape`."""

    def whole(self) -> Tensor:
        return Gridded(self.shape, self.dtype, self, (0,) * len(self.shape))

    def indices(self, starts: Shape, sizes: Shape) -> Iterator[Shape]:
        bounds = zip(starts, sizes, self.cell, strict=True)
        return product(*(range(start // step, -(-(start + size) // step)) for start, size, step in bounds))


@dataclass(frozen=True, slots=True)
class Gridded(Tensor):
    grid: Grid
    starts: Shape

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return Gridded(sizes, self.dtype, self.grid, tuple(map(int.__add__, self.starts, starts)))

    def _parts(self) -> Iterator[tuple[Shape, Tensor]]:
        for index in self.grid.indices(self.starts, self.shape):
            place, inside, extent = [], [], []
            for number, step, start, size in zip(index, self.grid.cell, self.starts, self.shape, strict=True):
                low, high = max(start, number * step), min(start + size, (number + 1) * step)
                place.append(low - start)
                inside.append(low - number * step)
                extent.append(high - low)
            yield tuple(place), self.grid.at(index).window(tuple(inside), tuple(extent))

    def inputs(self) -> list[Tensor]:
        return [] if self.grid.is_costly else [part for _, part in self._parts()]

    def fill(self, out: Array) -> None:
        for place, part in self._parts():
            part.fill(out[slices(place, part.shape)] if place else out)
