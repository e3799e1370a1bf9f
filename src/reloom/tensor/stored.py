"""Tensors that are views of stored bytes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import TypeGuard

import numpy as np

from reloom.errors import ReloomError
from reloom.storage.local import LocalFiles
from reloom.storage.location import ByteSource, InMemory, Location
from reloom.tensor import compiled
from reloom.tensor.boxes import Shape, dense_strides
from reloom.tensor.buffers import new_buffer
from reloom.tensor.dtypes import BYTE, Array, DType, bits, raw
from reloom.tensor.lazy import BLOCK_BYTES, Mosaic, Tensor, Zeros
from reloom.tensor.tally import is_tallied, note_read

MAX_NAME_LENGTH = 1024
MAX_RANK = 8
MAX_ELEMENTS = 1 << 48
_ROW_WORTH_A_CALL = 1 << 10  # from compiled code
_GAP_WORTH_A_CALL = 16 << 10  # reading through a shorter gap is cheaper than another system call


@dataclass(frozen=True, slots=True)
class Stored(Tensor):
    source: ByteSource
    offset: int  # in bytes
    strides: Shape  # in elements

    def _window(self, starts: Shape, sizes: Shape) -> "Stored":
        skipped = sum(map(int.__mul__, starts, self.strides)) * self.dtype.itemsize
        return Stored(sizes, self.dtype, self.source, self.offset + skipped, self.strides)

    def _split(self, edges: list[int], axis: int) -> list[Tensor]:
        # Directly, and sharing one shape: a plan cuts a hundred thousand experts.
        size, step = edges[1], self.strides[axis] * self.dtype.itemsize
        if not size or edges != list(range(0, edges[-1] + 1, size)):
            return Tensor._split(self, edges, axis)
        shape = _resized(self.shape, axis, size)
        return [
            Stored(shape, self.dtype, self.source, self.offset + at * step, self.strides) for at in edges[:-1]
        ]

    def strip(self) -> tuple[Hashable, int] | None:
        column, misalignment = divmod(self.offset, self.dtype.itemsize)
        rows: tuple[object, ...] = (self.source, self.dtype, self.shape[0], self.strides[0], misalignment)
        return (rows, column) if self.strides[1] == 1 else None

    def stored_range(self) -> tuple[Hashable, int, int] | None:
        file = self.source
        return (file, self.offset, self.offset + self.span) if isinstance(file, Location) else None

    @property
    def span(self) -> int:
        return _span(self.shape, self.strides) * self.dtype.itemsize

    @property
    def _is_dense(self) -> bool:
        dense = dense_strides(self.shape)
        return self.strides == dense or all(
            size == 1 or stride == wanted
            for size, stride, wanted in zip(self.shape, self.strides, dense, strict=True)
        )

    def _with_unit_axes(self, shape: Shape) -> Tensor:
        kept = iter([stride for stride, size in zip(self.strides, self.shape, strict=True) if size != 1])
        strides = tuple([1 if size == 1 else next(kept) for size in shape])
        return Stored(shape, self.dtype, self.source, self.offset, strides)

    def runs(self) -> list[Tensor]:
        if self._is_dense:
            return [Stored((self.size,), self.dtype, self.source, self.offset, (1,))]
        return Tensor.runs(self)

    def _fold(self, shape: Shape) -> Tensor:
        strides = tuple(stride * self.strides[0] for stride in dense_strides(shape))
        return Stored(shape, self.dtype, self.source, self.offset, strides)

    def fill(self, out: Array) -> None:
        itemsize, span = self.dtype.itemsize, self.span
        if out.flags.c_contiguous and self._is_dense:
            self.source.read_ranges([(self.offset, raw(out))])
            note_read(self.source, self.offset, raw(out))
        elif self._fill_by_rows(out):
            return
        elif self._has_distant_rows:
            step = self.strides[0] * itemsize
            rows, width = raw(buffer := new_buffer(self.shape, self.dtype)), self.shape[1] * itemsize
            self.source.read_ranges(
                (self.offset + row * step, rows[row * width : (row + 1) * width]) for row in range(len(out))
            )
            bits(out)[...] = bits(buffer)
        elif span <= BLOCK_BYTES:
            self.source.read_ranges([(self.offset, raw(buffer := np.empty(span, BYTE)))])
            if self._is_dense:
                note_read(self.source, self.offset, raw(buffer))
            strides = [stride * itemsize for stride in self.strides]
            bits(out)[...] = np.ndarray(self.shape, f"u{itemsize}", buffer, strides=strides)
        else:
            self._fill_in_parts(out, span)

    def _fill_by_rows(self, out: Array) -> bool:
        """Reads each row straight into its place, if the file is in the page cache and the kernels are built."""
        file, itemsize = self.source, self.dtype.itemsize
        if len(self.shape) != 2 or self.strides[1] != 1 or self.shape[1] * itemsize < _ROW_WORTH_A_CALL:
            return False
        if not (isinstance(file, Location) and isinstance(file.files, LocalFiles)):
            return False
        if self._is_dense and is_tallied(file):  # Its checksum is taken from one run of bytes.
            return False
        read = partial(compiled.read_rows, out, offset=self.offset, step=self.strides[0] * itemsize)
        return file.files.read_if_cached(file.path, self.offset, self.offset + self.span, read)

    @property
    def _has_distant_rows(self) -> bool:
        if len(self.shape) != 2 or self.strides[1] != 1 or self.nbytes > 8 * BLOCK_BYTES:
            return False
        return (self.strides[0] - self.shape[1]) * self.dtype.itemsize > _GAP_WORTH_A_CALL

    def _fill_in_parts(self, out: Array, span: int) -> None:
        axis = max(range(len(self.shape)), key=lambda axis: (self.shape[axis] - 1) * self.strides[axis])
        length = self.shape[axis]
        step = max(1, length * BLOCK_BYTES // span)
        for start in range(0, length, step):
            stop = min(start + step, length)
            self.narrow(axis, start, stop).fill(out[(slice(None),) * axis + (slice(start, stop),)])


@dataclass(frozen=True, slots=True)
class Deferred(Tensor):
    """A window on a tensor whose header is parsed only if its values are read."""

    whole: Callable[[], Tensor]
    starts: Shape

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        return Deferred(sizes, self.dtype, self.whole, tuple(map(int.__add__, self.starts, starts)))

    def strip(self) -> tuple[Hashable, int] | None:
        return (id(self.whole), self.starts[0], self.shape[0]), self.starts[1]

    def stored_range(self) -> tuple[Hashable, int, int]:
        axis = max(0, len(self.shape) - 2)  # The unit is a row.
        start, rows = (self.starts[axis], self.shape[axis]) if self.shape else (0, 1)
        return (id(self.whole), self.starts[:axis]), start, start + rows

    def inputs(self) -> list[Tensor]:
        return [self.whole().window(self.starts, self.shape)]

    def fill(self, out: Array) -> None:
        self.whole().window(self.starts, self.shape).fill(out)


def dense_parts(tensor: Tensor) -> list[Stored]:
    """Gives unbroken ranges of stored bytes that, end to end, are the tensor. Empty if it is anything else."""
    if isinstance(tensor, Stored):
        return [tensor] if tensor._is_dense else []
    if not isinstance(tensor, Mosaic):
        return []
    tiles = [tile for _, tile in sorted(tensor.tiles, key=lambda tile: tile[0])]
    parts = [t for t in tiles if isinstance(t, Stored) and t._is_dense and t.shape[1:] == tensor.shape[1:]]
    return parts if len(parts) == len(tiles) else []


def stored(source: ByteSource, offset: int, shape: Shape, dtype: DType) -> Tensor:
    return Stored(shape, dtype, source, offset, dense_strides(shape)) if all(shape) else Zeros(shape, dtype)


def strided(source: ByteSource, offset: int, room: int, shape: Shape, strides: Shape, dtype: DType) -> Tensor:
    """Gives a view that a file describes, which must lie within the `room` bytes from `offset`."""
    if not all(shape):
        return Zeros(shape, dtype)
    if len(strides) != len(shape) or _span(shape, strides) * dtype.itemsize > room:
        raise ReloomError(f"{source}: a tensor of shape {list(shape)} reaches outside its storage.")
    if len(shape) == 2 and min(shape) > 1 and strides[0] == 1 < strides[1]:
        return Stored(shape[::-1], dtype, source, offset, strides[::-1]).transpose()
    return Stored(shape, dtype, source, offset, strides)


def whole_file(file: Location) -> Tensor:
    return stored(file, 0, (file.size(),), BYTE)


def from_array(array: Array) -> Tensor:
    return stored(InMemory(array.tobytes()), 0, array.shape, array.dtype)


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 1 << 63


def checked_shape(value: object, where: object) -> Shape:
    """Gives a shape as a file states it, held to the limits."""
    if not isinstance(value, (list, tuple)) or len(value) > MAX_RANK or not all(map(is_count, value)):
        raise ReloomError(f"{where}: a shape is not a list of at most {MAX_RANK} sizes.")
    if prod(filter(None, value)) > MAX_ELEMENTS:
        raise ReloomError(f"{where}: the shape {list(value)} is past the limit of 2^48 elements.")
    return tuple(value)


@lru_cache(maxsize=1024)
def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _span(shape: Shape, strides: Shape) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
