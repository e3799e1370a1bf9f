"""Lazy tensors: slicing, joining and transposing describe a result and read nothing."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import TypeAlias

import numpy as np

from reloom.errors import ReloomError
from reloom.tensor.boxes import Shape, cover, slices
from reloom.tensor.buffers import new_buffer
from reloom.tensor.dtypes import Array, DType, bits
from reloom.tensor.transposing import fill_transposes

BLOCK_BYTES = 1 << 20  # stays in a core's cache between being read, summed and written
# A block of a transposed matrix takes a little from every stored row, so it must be much larger.
TRANSPOSED_BLOCK_BYTES = 32 << 20
_LARGE_BYTES = 8 << 20  # longer reads all take a whole block, so that one's buffer suits the next
MAX_PIECES = 1 << 18  # that one tensor is taken apart into; each costs memory, whatever its size

# Freeing one large buffer teaches glibc to keep smaller ones, instead of faulting each in afresh.
np.empty(8 * BLOCK_BYTES, np.uint8)

Tile: TypeAlias = tuple[Shape, "Tensor"]  # where it starts in a mosaic, and what lies there
Change: TypeAlias = Callable[["Tensor"], "Tensor"]


@dataclass(frozen=True, slots=True)
class Tensor:  # It is no ABC, since that slows `isinstance`, which a plan calls a million times.
    """A shape, a dtype and a way to produce the values. Equal tensors are the same view of the same bytes."""

    shape: Shape
    dtype: DType

    @abstractmethod
    def _window(self, starts: Shape, sizes: Shape) -> "Tensor": ...

    @abstractmethod
    def fill(self, out: Array) -> None:
        """Writes the values into `out`, which has this shape and dtype and need not be contiguous."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def block_bytes(self) -> int:
        """Tells how much of this tensor is best read at once."""
        return BLOCK_BYTES

    @property
    def is_transposed(self) -> bool:
        """Tells whether it is stored the other way. Quantised and merged tensors have large blocks too, but less so."""
        return self.block_bytes > _LARGE_BYTES

    @property
    def buffer_bytes(self) -> int:
        """Gives the most that `blocks` holds."""
        return self.block_bytes if self.nbytes > _LARGE_BYTES else min(self.block_bytes, self.nbytes)

    @property
    def summarised_bytes(self) -> int:
        """For scales, it tells how many bytes of weights they are found from."""
        return 0

    def stored_range(self) -> tuple[Hashable, int, int] | None:
        """For a view of stored values, it gives what holds them, and a start and stop in that, in any unit.
        It reads nothing. Jobs whose ranges overlap run together."""
        return None

    def strip(self) -> tuple[Hashable, int] | None:
        """For columns of a wider matrix, it gives what stands for its rows, and how far along them these start.
        A `window` may then reach to the right, as far as the end of another strip of the same rows."""
        return None

    def window(self, starts: Shape, sizes: Shape) -> "Tensor":
        if sizes == self.shape:
            return self
        return self._window(starts, sizes) if all(sizes) else Zeros(sizes, self.dtype)

    def narrow(self, axis: int, start: int, stop: int) -> "Tensor":
        if not 0 <= start <= stop <= self.shape[axis]:
            raise ValueError(f"{start}:{stop} is outside axis {axis} of {self.shape}")
        return self.window(_put((0,) * len(self.shape), axis, start), _put(self.shape, axis, stop - start))

    def split(self, sizes: Sequence[int], axis: int = 0) -> list["Tensor"]:
        if sum(sizes) != self.shape[axis]:
            raise ValueError(f"sizes {sizes} do not add up to axis {axis} of {self.shape}")
        return self._split([0, *accumulate(sizes)], axis) if len(sizes) > 1 else [self]

    def _split(self, edges: list[int], axis: int) -> list["Tensor"]:
        zeros, before, after = (0,) * len(self.shape), self.shape[:axis], self.shape[axis + 1 :]
        if edges != sorted(edges):
            raise ValueError(f"{edges} are no edges of axis {axis} of {self.shape}")
        return [
            self.window((*zeros[:axis], start, *zeros[axis + 1 :]), (*before, stop - start, *after))
            for start, stop in pairwise(edges)
        ]

    def chunk(self, count: int, axis: int = 0) -> list["Tensor"]:
        if count > 2:
            self._require_few(count)
        size, spare = divmod(self.shape[axis], count)
        if spare or not size or count == 1:
            return self.split([size] * count, axis)
        return self._split(list(range(0, size * count + 1, size)), axis)

    def _require_few(self, pieces: int) -> None:
        if pieces > min(MAX_PIECES, self.size):
            raise ReloomError(
                f"A tensor of shape {list(self.shape)} would be taken apart into {pieces:,} pieces. "
                f"The limit is {MAX_PIECES:,}, and none may be empty."
            )

    def unstack(self) -> list["Tensor"]:
        return [part.reshape(self.shape[1:]) for part in self.chunk(self.shape[0])] if self.shape[0] else []

    def pad_rows(self, rows: int) -> "Tensor":
        return concat([self, Zeros((rows - self.shape[0], *self.shape[1:]), self.dtype)])

    def transpose(self) -> "Tensor":
        rows, columns = self.shape
        return Transposed((columns, rows), self.dtype, self)

    def reshape(self, shape: Shape) -> "Tensor":
        if shape == self.shape:
            return self
        if prod(shape) != self.size:
            raise ValueError(f"{self.shape} cannot be reshaped to {shape}")
        if not self.size:
            return Zeros(shape, self.dtype)
        if _without_ones(shape) == _without_ones(self.shape):
            return self._with_unit_axes(shape)
        tiles: list[Tile] = []
        position = 0
        for run in self.runs():
            first = position
            for starts, sizes in cover(shape, first, first + run.size, run.size):
                tiles.append(
                    (starts, run.narrow(0, position - first, position - first + prod(sizes))._fold(sizes))
                )
                position += prod(sizes)
        return mosaic(shape, self.dtype, tiles)

    def _with_unit_axes(self, shape: Shape) -> "Tensor":
        return Squeezed(shape, self.dtype, self)

    def runs(self) -> list["Tensor"]:
        """Gives one-dimensional tensors that, end to end, hold the values in row-major order."""
        if len(self.shape) < 2:
            return [self.reshape((self.size,))]
        self._require_few(prod(self.shape[:-1]))
        return [run for row in self.unstack() for run in row.runs()]

    def _fold(self, shape: Shape) -> "Tensor":
        """This one-dimensional tensor in `shape`."""
        if len(_without_ones(shape)) < 2:
            return self.reshape(shape)
        return stack([part._fold(shape[1:]) for part in self.chunk(shape[0])])

    def map_leaves(self, change: Change, dtype: DType) -> "Tensor":
        """Applies an elementwise `change` beneath all rearranging, where reads are sequential."""
        return change(self)

    def with_rows(self, choose: Change) -> "Tensor | None":
        """Gives `choose(self)`, if choosing rows of what this tensor is computed from is cheaper."""
        return None

    def inputs(self) -> list["Tensor"]:
        values = [getattr(self, name) for name in self.__dataclass_fields__]
        return [value for value in values if isinstance(value, Tensor)]

    def read(self) -> Array:
        out = np.empty(self.shape, self.dtype)
        if self.size:
            self.fill(out)
        return out

    def blocks(self, start: int = 0, stop: int | None = None, elements: int | None = None) -> Iterator[Array]:
        """Gives elements `start` to `stop` in row-major order, as flat blocks that share one buffer."""
        stop = self.size if stop is None else stop
        elements = elements or self.block_bytes // self.dtype.itemsize
        is_large = (stop - start) * self.dtype.itemsize > _LARGE_BYTES
        buffer = new_buffer((elements if is_large else min(elements, stop - start),), self.dtype)
        for starts, sizes in cover(self.shape, start, stop, elements):
            block = buffer[: prod(sizes)]
            self.window(starts, sizes).fill(block.reshape(sizes))
            yield block


@dataclass(frozen=True, slots=True)
class Zeros(Tensor):
    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return Zeros(sizes, self.dtype)

    def reshape(self, shape: Shape) -> Tensor:
        return Zeros(shape, self.dtype)

    def transpose(self) -> Tensor:
        return Zeros(self.shape[::-1], self.dtype)

    def fill(self, out: Array) -> None:
        bits(out)[...] = 0


@dataclass(frozen=True, slots=True)
class Mosaic(Tensor):
    """Tiles that cover the shape exactly. Build one with `mosaic`, `concat` or `stack`."""

    tiles: tuple[Tile, ...]

    @property
    def block_bytes(self) -> int:
        return max(tile.block_bytes for _, tile in self.tiles)

    @property
    def summarised_bytes(self) -> int:
        return sum(tile.summarised_bytes for _, tile in self.tiles)

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        top, bottom = starts[0], starts[0] + sizes[0]
        near = [(at, tile) for at, tile in self.tiles if at[0] < bottom and top < at[0] + tile.shape[0]]
        return self._crop(near, starts, sizes)

    def _crop(self, tiles: Iterable[Tile], starts: Shape, sizes: Shape) -> Tensor:
        kept = []
        for at, tile in tiles:
            origin, inside, extent = [], [], []
            for first, length, start, size in zip(at, tile.shape, starts, sizes, strict=True):
                low, high = max(first, start), min(first + length, start + size)
                if low >= high:
                    break
                origin.append(low - start)
                inside.append(low - first)
                extent.append(high - low)
            else:
                kept.append((tuple(origin), tile.window(tuple(inside), tuple(extent))))
        return mosaic(sizes, self.dtype, kept)

    def _split(self, edges: list[int], axis: int) -> list[Tensor]:
        # One pass over the tiles: a stack of experts has tens of thousands of them.
        groups: list[list[Tile]] = [[] for _ in edges[1:]]
        for at, tile in self.tiles:
            last = at[axis] + tile.shape[axis] - 1
            for part in range(bisect_right(edges, at[axis]) - 1, bisect_right(edges, last)):
                groups[part].append((at, tile))
        zeros = (0,) * len(self.shape)
        return [
            self._crop(group, _put(zeros, axis, edges[i]), _put(self.shape, axis, edges[i + 1] - edges[i]))
            for i, group in enumerate(groups)
        ]

    def transpose(self) -> Tensor:
        return Mosaic(self.shape[::-1], self.dtype, tuple((at[::-1], t.transpose()) for at, t in self.tiles))

    def _with_unit_axes(self, shape: Shape) -> Tensor:
        tiles = [
            (_moved(at, self.shape, shape, 0), tile.reshape(_moved(tile.shape, self.shape, shape, 1)))
            for at, tile in self.tiles
        ]
        return Mosaic(shape, self.dtype, tuple(tiles))

    def runs(self) -> list[Tensor]:
        if any(tile.shape[1:] != self.shape[1:] for _, tile in self.tiles):
            return Tensor.runs(self)
        return [run for _, tile in sorted(self.tiles, key=lambda tile: tile[0]) for run in tile.runs()]

    def map_leaves(self, change: Change, dtype: DType) -> Tensor:
        return Mosaic(
            self.shape, dtype, tuple((at, tile.map_leaves(change, dtype)) for at, tile in self.tiles)
        )

    def inputs(self) -> list[Tensor]:
        return [tile for _, tile in self.tiles]

    def fill(self, out: Array) -> None:
        transposes = []
        for at, tile in self.tiles:
            place = out[slices(at, tile.shape)]
            inner = tile.inner if isinstance(tile, Squeezed) else tile
            if isinstance(inner, Transposed):
                transposes.append((inner.matrix, place.reshape(inner.shape)))
            else:
                tile.fill(place)
        fill_transposes(transposes)


@dataclass(frozen=True, slots=True)
class Transposed(Tensor):
    matrix: Tensor

    @property
    def block_bytes(self) -> int:
        return TRANSPOSED_BLOCK_BYTES

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return Transposed(sizes, self.dtype, self.matrix.window(starts[::-1], sizes[::-1]))

    def transpose(self) -> Tensor:
        return self.matrix

    def map_leaves(self, change: Change, dtype: DType) -> Tensor:
        return Transposed(self.shape, dtype, self.matrix.map_leaves(change, dtype))

    def fill(self, out: Array) -> None:
        fill_transposes([(self.matrix, out)])


@dataclass(frozen=True, slots=True)
class Squeezed(Tensor):
    """Another tensor with axes of size one added or removed."""

    inner: Tensor

    @property
    def block_bytes(self) -> int:
        return self.inner.block_bytes

    @property
    def summarised_bytes(self) -> int:
        return self.inner.summarised_bytes

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        old, new = self.shape, self.inner.shape
        return self.inner.window(_moved(starts, old, new, 0), _moved(sizes, old, new, 1)).reshape(sizes)

    def _with_unit_axes(self, shape: Shape) -> Tensor:
        return self.inner.reshape(shape)

    def map_leaves(self, change: Change, dtype: DType) -> Tensor:
        return Squeezed(self.shape, dtype, self.inner.map_leaves(change, dtype))

    def fill(self, out: Array) -> None:
        self.inner.fill(out.reshape(self.inner.shape))


def mosaic(shape: Shape, dtype: DType, tiles: Iterable[Tile]) -> Tensor:
    """Gives the tensor that `tiles` make up. Check tiles that a file describes with `boxes.tile_exactly` first."""
    flat: list[Tile] = []
    for at, tile in tiles:
        if isinstance(tile, Mosaic):
            flat += [(tuple(map(int.__add__, at, inside)), part) for inside, part in tile.tiles]
        elif all(tile.shape):
            flat.append((at, tile))
    if len(flat) > 1:
        return Mosaic(shape, dtype, tuple(flat))
    return flat[0][1] if flat else Zeros(shape, dtype)


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(
        p.dtype != first.dtype
        or (p.shape != first.shape and _put(p.shape, axis, 0) != _put(first.shape, axis, 0))
        for p in parts
    ):
        raise ValueError(f"cannot join {[(p.shape, p.dtype.name) for p in parts]} along axis {axis}")
    edges = [0, *accumulate(part.shape[axis] for part in parts)]
    zeros = (0,) * len(first.shape)
    tiles = [(_put(zeros, axis, edge), part) for edge, part in zip(edges, parts, strict=False)]
    return mosaic(_put(first.shape, axis, edges[-1]), first.dtype, tiles)


def stack(parts: Sequence[Tensor]) -> Tensor:
    return concat([part.reshape((1, *part.shape)) for part in parts])


def _put(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _moved(values: Shape, old: Shape, new: Shape, for_unit_axes: int) -> Shape:
    """Moves per-axis `values` from the shape `old` to a shape `new` that differs only by axes of size one."""
    kept = iter([value for value, size in zip(values, old, strict=True) if size != 1])
    return tuple([for_unit_axes if size == 1 else next(kept) for size in new])
