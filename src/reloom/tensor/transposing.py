"""Copies matrices into their transposes, a cache-sized band at a time."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol, TypeAlias

from reloom.tensor import compiled
from reloom.tensor.boxes import Shape
from reloom.tensor.buffers import new_buffer
from reloom.tensor.dtypes import Array, DType, bits

_Target: TypeAlias = tuple[int, Array]  # a matrix's column, and where those from it on go, as rows

_REACH = 8192  # columns that are read at once
_WIDEST_GAP = 2048  # unwanted columns that are cheaper to read through than around


class Matrix(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    def window(self, starts: Shape, sizes: Shape) -> "Matrix": ...
    def strip(self) -> tuple[Hashable, int] | None: ...
    def fill(self, out: Array) -> None: ...


def fill_transposes(copies: Iterable[tuple[Matrix, Array]]) -> None:
    """Fills each array with the transpose of its matrix.

    Narrow strips of one stored matrix, such as its attention heads, are read together:
    each alone would cost a read for every row.
    """
    neighbours: dict[Hashable, list[tuple[int, Matrix, Array]]] = defaultdict(list)
    for matrix, out in copies:
        rows, column = matrix.strip() or (object(), 0)
        neighbours[rows].append((column, matrix, out))
    for strips in neighbours.values():
        strips.sort(key=lambda strip: strip[0])
        while strips:
            (first, matrix, _), width, targets = strips[0], 0, list[_Target]()
            for column, _, out in strips:
                if column - first > width + _WIDEST_GAP:
                    break
                targets.append((column - first, bits(out)))
                width = max(width, column - first + len(out))
            _fill(matrix.window((0, 0), (matrix.shape[0], width)), targets)
            del strips[: len(targets)]


def _fill(matrix: Matrix, targets: Sequence[_Target]) -> None:
    (rows, columns), itemsize = matrix.shape, matrix.dtype.itemsize
    band, reach = min(rows, 512 // itemsize), min(columns, _REACH)
    # Staged in rows of an odd number of cache lines: with a power-of-two stride a column's
    # lines evict each other, and the copy runs at a quarter of the speed.
    lines = -(-reach * itemsize // 64) | 1
    staging = new_buffer((band, lines * 64 // itemsize), matrix.dtype)
    for top in range(0, rows, band):
        for left in range(0, columns, reach):
            values = staging[: rows - top, : min(reach, columns - left)]
            matrix.window((top, left), values.shape).fill(values)
            for column, out in targets:
                start, stop = max(left, column), min(left + reach, column + len(out))
                if start < stop:
                    wanted = bits(values)[:, start - left : stop - left]
                    target = out[start - column : stop - column, top : top + band]
                    if not compiled.transpose(target, wanted):
                        target[...] = wanted.T
