"""Zarr arrays. Plain ones are views of their files, and any other is read through tensorstore."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from reloom.containers.tensor_stores import Store
from reloom.containers.text import json_bytes, read_json
from reloom.errors import ReloomError
from reloom.storage.location import Location
from reloom.tensor.boxes import Box, Shape, dense_strides
from reloom.tensor.compressed import Compressed, Unpacker
from reloom.tensor.dtypes import BFLOAT16, BY_NAME, FLOATS, Array, DType
from reloom.tensor.gridded import Grid
from reloom.tensor.lazy import Tensor, Zeros
from reloom.tensor.output import OutputFile, Payload
from reloom.tensor.stored import Stored, checked_shape

METADATA = ".zarray"
MAX_CHUNKS, MAX_CHUNK_BYTES = 1 << 20, 1 << 35

# It is zarr 2, since Orbax warns that a folder of zarr 3 may be malformed.
_PLAIN = {"zarr_format": 2, "order": "C", "compressor": None, "filters": None, "dimension_separator": "."}
_SPELLINGS = {dtype: dtype.name if dtype == BFLOAT16 else dtype.str for dtype in (*FLOATS, BY_NAME["int32"])}


@dataclass(frozen=True)
class Arrangement:
    """The axes are put in `order`. Then the axis `joined`, if there is one, takes in the next."""

    order: Shape
    joined: int | None = None

    def ordered(self, values: Shape) -> Shape:
        return tuple(values[axis] for axis in self.order)

    def of(self, sizes: Shape) -> Shape:
        sizes, at = self.ordered(sizes), self.joined
        return sizes if at is None else (*sizes[:at], sizes[at] * sizes[at + 1], *sizes[at + 2 :])

    def stored(self, values: Shape, inner: int, of_inner: int) -> Shape:
        """Undoes it for a box that has the whole of the inner axis, whose length is `inner`."""
        if (at := self.joined) is not None:
            values = (*values[:at], values[at] // inner, of_inner, *values[at + 1 :])
        return tuple(values[self.order.index(axis)] for axis in range(len(values)))

    @property
    def inner_axis(self) -> int | None:
        return None if self.joined is None else self.order[self.joined + 1]


@dataclass(frozen=True, kw_only=True)
class ZarrArray:
    shape: Shape
    dtype: DType
    chunk: Shape
    store: Store
    unpacker: Unpacker
    plain_folder: Location | None = None

    def __post_init__(self) -> None:
        if len(self.chunk) != len(self.shape) or not all(self.chunk):
            raise ReloomError(f"{self.store} is damaged: its chunks do not fit its shape.", code="damaged")
        if self.chunk_count > MAX_CHUNKS or prod(self.chunk) * self.dtype.itemsize > MAX_CHUNK_BYTES:
            raise ReloomError(
                f"{self.store} is past the limit of {MAX_CHUNKS:,} chunks of {MAX_CHUNK_BYTES:,} bytes.",
                code="limit",
            )

    @property
    def chunk_count(self) -> int:
        return chunks_in(self.shape, self.chunk)

    def tensor(self, first: int = 0, joined: int | None = None) -> Tensor:
        """Gives it with the axis `first` in front, and then with the axis `joined` and the next one as one."""
        order = tuple(sorted(range(len(self.shape)), key=lambda axis: axis != first))
        how = Arrangement(order, joined)
        if not all(self.shape):
            return Zeros(how.of(self.shape), self.dtype)
        cell = tuple(self.shape[axis] if axis == how.inner_axis else n for axis, n in enumerate(self.chunk))
        if self.plain_folder and cell == self.chunk and how.inner_axis in (None, *self._after(how)):
            return _Plain(self, self.plain_folder, how).whole()
        inner = 1 if how.inner_axis is None else self.shape[how.inner_axis]
        decode = _Decoder(self.store, how, inner)
        return Compressed(how.of(self.shape), self.dtype, how.of(cell), decode, self.unpacker).whole()

    def _after(self, how: Arrangement) -> range:
        """Two axes are one run of bytes only if nothing but axes of length one lies between them in a chunk."""
        outer = 0 if how.joined is None else how.order[how.joined]
        longer = (axis for axis in range(outer + 1, len(self.chunk)) if self.chunk[axis] > 1)
        return range(outer + 1, next(longer, len(self.chunk)) + 1)


def chunks_in(shape: Shape, chunk: Shape) -> int:
    return prod(-(-size // step) for size, step in zip(shape, chunk, strict=True))


@dataclass(frozen=True)
class _Decoder:
    store: Store
    how: Arrangement
    inner: int

    def __call__(self, box: Box) -> Array:
        starts, sizes = (
            self.how.stored(box[0], self.inner, 0),
            self.how.stored(box[1], self.inner, self.inner),
        )
        return self.store.read((starts, sizes), self.how.order).reshape(box[1])


class _Plain(Grid):
    def __init__(self, array: ZarrArray, folder: Location, how: Arrangement) -> None:
        super().__init__(how.of(array.shape), array.dtype, how.of(array.chunk))
        strides, at = how.ordered(dense_strides(array.chunk)), how.joined
        self._folder, self._how = folder, how
        self._strides = strides if at is None else strides[:at] + strides[at + 1 :]

    def at(self, index: Shape) -> Tensor:
        file = self._folder / _key(self._how.stored(index, 1, 0))
        return Stored(self.cell, self.dtype, file, 0, self._strides)


def _key(index: Sequence[int]) -> str:
    return ".".join(map(str, index)) or "0"


def plain_array(folder: Location, store: Store, unpacker: Unpacker) -> ZarrArray | None:
    """Gives the array in `folder` if its chunks are bare values and all are there."""
    described = read_json(folder / METADATA) if (folder / METADATA).is_file() else {}
    dtype = next(
        (dtype for dtype, spelling in _SPELLINGS.items() if spelling == described.get("dtype")), None
    )
    if dtype is None or any(described.get(key) != value for key, value in _PLAIN.items()):
        return None
    shape, chunk = (checked_shape(described.get(key), folder) for key in ("shape", "chunks"))
    array = ZarrArray(
        shape=shape, dtype=dtype, chunk=chunk, store=store, unpacker=unpacker, plain_folder=folder
    )
    grid, size = (
        _Plain(array, folder, Arrangement(tuple(range(len(shape))))),
        prod(chunk) * array.dtype.itemsize,
    )
    for file in (folder / _key(index) for index in grid.indices((0,) * len(shape), shape)):
        if not file.is_file():
            return None
        if file.size() != size:
            raise ReloomError(
                f"{file} is damaged: it has {file.size():,} bytes, not {size:,}.", code="damaged"
            )
    return array


def array_files(
    folder: str, shape: Shape, chunk: Shape, chunks: Sequence[tuple[Shape, Tensor]]
) -> Iterator[OutputFile]:
    """Each of `chunks` is an index, and a tensor that has the chunk's values in row-major order."""
    if (dtype := chunks[0][1].dtype) not in _SPELLINGS:
        raise ReloomError(f"{folder} would be in {dtype.name}, in which reloom writes no zarr.")
    own = {"shape": shape, "chunks": chunk, "dtype": _SPELLINGS[dtype], "fill_value": None}
    yield OutputFile(f"{folder}/{METADATA}", [json_bytes(_PLAIN | own)])
    for index, tensor in chunks:
        yield OutputFile(f"{folder}/{_key(index)}", [Payload(tensor)])
