"""torch.distributed.checkpoint: `.metadata` lists each tensor's chunks, which are torch zips laid end to end."""

import pickle
import pickletools
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from math import prod
from operator import attrgetter
from typing import Any, TypeAlias

from reloom.containers.dcp_chunks import open_chunk
from reloom.containers.dcp_metadata import Place, Places, unpickle_records
from reloom.containers.inert import Object
from reloom.containers.torch_file import (
    MAX_PICKLE_BYTES,
    TorchFile,
    read_torch_zip,
    torch_dtype,
)
from reloom.containers.unpickle import unpickle
from reloom.errors import ReloomError, some
from reloom.storage.location import Location
from reloom.tensor.boxes import Box, Shape, tile_exactly
from reloom.tensor.checks import Checksum, Region
from reloom.tensor.dtypes import DType
from reloom.tensor.lazy import Tensor, mosaic
from reloom.tensor.stored import Deferred, checked_shape, is_count

METADATA = ".metadata"
MAX_METADATA_OPCODES = 150_000_000  # Megatron takes about 125 a chunk, and optimizer state has chunks too
_QUICKLY_READ_BYTES = 4 << 20
_MANY_CHUNKS = 128
_SAMPLE_BYTES = 256 << 10


@dataclass(frozen=True, slots=True)
class Item:
    """One torch zip inside a data file."""

    file: Location
    offset: int
    length: int

    def open(self) -> TorchFile:
        return read_torch_zip(self.file, self.offset, self.length)


_Items: TypeAlias = dict[str, dict[Shape | None, Item]]  # by key, and by where a chunk starts


@dataclass(frozen=True)
class Chunk:
    """Part of a tensor. Calling it gives the values; running it is the `Check` of its checksums."""

    key: str
    item: Item
    shape: Shape
    dtype: DType

    @cached_property
    def _opened(self) -> tuple[Tensor, list[Checksum]]:
        found, checksums = open_chunk(self.item.file, self.item.offset, self.item.length, self.shape)
        if not isinstance(found, Tensor) or (found.dtype, found.size) != (self.dtype, prod(self.shape)):
            raise ReloomError(f"{self.item.file}: a chunk of {self.key} is not what {METADATA} says it is.")
        return found.reshape(self.shape), checksums

    def __call__(self) -> Tensor:
        return self._opened[0]

    @property
    def nbytes(self) -> int:
        return self.item.length

    @property
    def region(self) -> Region:
        return Region(self.item.file, "crc32", self.item.offset, self.item.offset + self.item.length)

    def run(self) -> None:
        for check in self._opened[1]:
            check.run()


@dataclass(frozen=True)
class _Chunks:
    """Calling it gives the tensor that they make up."""

    shape: Shape
    dtype: DType
    starts: tuple[Shape, ...]
    chunks: tuple[Chunk, ...]

    @cached_property
    def _whole(self) -> Tensor:
        origin = (0,) * len(self.shape)
        tiles = (Deferred(chunk.shape, self.dtype, chunk, origin) for chunk in self.chunks)
        return mosaic(self.shape, self.dtype, zip(self.starts, tiles, strict=True))

    def __call__(self) -> Tensor:
        return self._whole


@dataclass(frozen=True)
class Dcp:
    tensors: dict[str, Tensor]
    objects: dict[str, Item]
    chunks: list[Chunk]
    skipped: list[str]
    overlong: list[str]  # These data files go on past their last chunk.


def read_dcp(folder: Location, skip: Callable[[str], bool]) -> Dcp:
    """Only `.metadata` is read. Keys that `skip` accepts are listed and not examined."""
    where = folder / METADATA
    if (size := where.size()) > MAX_PICKLE_BYTES:
        raise ReloomError(
            f"{where} has a pickle of {size:,} bytes; the limit is {MAX_PICKLE_BYTES:,}.", code="limit"
        )
    match _unpickled(where, size):
        case Object(fields={"state_dict_metadata": dict(entries), "storage_data": dict(places)}):
            items, overlong = _items(folder, places, skip)
        case _:
            raise ReloomError(f"{where} is not the metadata of a torch distributed checkpoint.")
    _require_apart(item for of_key in items.values() for item in of_key.values())
    box_of, fit = cache(lambda chunk: _box(chunk, where)), cache(tile_exactly)  # tensors are cut alike
    result = Dcp({}, {}, [], [], overlong)
    for key, entry in entries.items():
        if not isinstance(key, str) or not isinstance(entry, Object):
            raise ReloomError(f"{where} is damaged: an entry is malformed.", code="damaged")
        if skip(key):
            result.skipped.append(key)
        elif entry.kind.endswith(".BytesStorageMetadata") and None in items.get(key, ()):
            result.objects[key] = items[key][None]
        else:
            result.tensors[key] = _assemble(where, key, entry, items.pop(key, {}), result.chunks, box_of, fit)
    if unlisted := [key for key, of_key in items.items() if of_key.keys() - {None}]:
        raise ReloomError(
            f"{where} is damaged: it places chunks of {some(unlisted, 1)}, but has no such tensor.",
            code="damaged",
        )
    return result


def _refuse_early(where: Location, size: int) -> None:
    """Its two ends may already condemn a file that would take minutes to read."""
    head = where.head(_SAMPLE_BYTES)
    if where.read(size - 1, 1) != pickle.STOP:
        raise ReloomError(f"{where} is cut short.", code="damaged")
    count = position = 0
    with suppress(ValueError):  # the sample ends within an opcode
        for _, _, at in pickletools.genops(head):
            count, position = count + 1, at or 0
    if position > _SAMPLE_BYTES // 2 and count * size // position > MAX_METADATA_OPCODES:
        raise ReloomError(
            f"{where} has about {count * size // position:,} opcodes, past the limit of {MAX_METADATA_OPCODES:,}.",
            code="limit",
        )
    if b"Metadata" not in head:
        raise ReloomError(f"{where} is not the metadata of a torch distributed checkpoint.")


def _unpickled(where: Location, size: int) -> Any:
    if size > _QUICKLY_READ_BYTES:
        _refuse_early(where, size)
        # Whatever stops this reading, the plain one either gets past it or says what is wrong.
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            return unpickle_records(where.read(0, size), where, MAX_METADATA_OPCODES)
    return unpickle(where.open(), where, max_opcodes=MAX_METADATA_OPCODES)


def _require_apart(items: Iterable[Item]) -> None:
    by_file: dict[str, list[Item]] = {}
    for item in items:
        by_file.setdefault(item.file.path, []).append(item)
    for held in by_file.values():
        for item, following in pairwise(sorted(held, key=attrgetter("offset", "length"))):
            if following.offset < item.offset + item.length:
                raise ReloomError(f"{item.file}: two chunks share the bytes at {following.offset:,}.")


def _places(stated: dict[Any, Any]) -> Iterator[Place]:
    """Each is let go as it is given."""
    for index in list(stated):
        if isinstance(place := stated.pop(index), Places):
            yield from place
        else:
            of, at = (part.fields if isinstance(part, Object) else {} for part in (index, place))
            lying = (at.get("relative_path"), at.get("offset"), at.get("length"))
            yield Place(of.get("fqn"), of.get("offset"), *lying, bool(at.get("transform_descriptors")))


def _items(folder: Location, places: dict[Any, Any], skip: Callable[[str], bool]) -> tuple[_Items, list[str]]:
    @cache
    def data_file(name: str) -> tuple[Location, int]:
        file = folder / posixpath.normpath(name)  # so that no file has two names
        return file, file.size()

    items: _Items = {}
    sizes: dict[str, int] = {}
    ends: dict[str, int] = {}
    skips, start_of = cache(skip), cache(lambda starts: _size(starts, folder / METADATA))
    for key, starts, name, offset, length, is_transformed in _places(places):
        is_placed = type(name) is str and is_count(offset) and is_count(length)
        if is_placed and offset + length > ends.get(name, -1):
            ends[name] = offset + length
        if type(key) is str and skips(key):
            continue
        if not (type(key) is str and is_placed):
            raise ReloomError(
                f"{folder / METADATA} is damaged: a chunk's place is malformed.", code="damaged"
            )
        file, size = data_file(name)
        sizes[name] = size
        if is_transformed:
            raise ReloomError(
                f"{file}: {key} is compressed or otherwise transformed, which reloom does not read."
            )
        if offset + length > size:
            raise ReloomError(
                f"{file} is cut short: {key} needs {offset + length:,} bytes, and it has {size:,}.",
                code="damaged",
            )
        start = (
            start_of(starts) if type(starts) is Object else None if starts is None else _size(starts, file)
        )
        if start in (of_key := items.setdefault(key, {})):
            raise ReloomError(f"{folder / METADATA} lists a chunk of {key} twice.")
        of_key[start] = Item(file, offset, length)
    return items, [name for name, size in sizes.items() if size > ends[name]]


def _assemble(
    where: Location,
    key: str,
    entry: Object,
    items: dict[Shape | None, Item],
    found: list[Chunk],
    box_of: Callable[[Object | None], Box],
    fit: Callable[[Shape, tuple[Box, ...]], bool],
) -> Tensor:
    match entry.fields:
        case {
            "properties": Object(state=(stated, *_) | {"dtype": stated}),
            "size": size,
            "chunks": list(chunks),
        }:
            shape, dtype = _size(size, where), torch_dtype(stated)
        case _:
            raise ReloomError(
                f"{where} is damaged: the entry for {key} is malformed or has no data.", code="damaged"
            )
    if dtype is None:
        raise ReloomError(f"{where}: {key} has a dtype that reloom does not read.")
    boxes, own = [], []
    for chunk in chunks:
        starts, sizes = box = box_of(chunk if isinstance(chunk, Object) else None)
        if not all(sizes) and all(shape):  # a rank that got no rows; several may name the same place
            continue
        item = items.pop(starts, None)
        if item is None or not len(starts) == len(sizes) == len(shape):
            raise ReloomError(f"{where}: the chunk of {key} at {list(starts)} is missing or listed twice.")
        boxes.append(box)
        own.append(Chunk(key, item, sizes, dtype))
        if prod(sizes) * dtype.itemsize > item.length:
            raise ReloomError(
                f"{where}: the chunk of {key} at {list(starts)} is larger than its stored bytes."
            )
    if not fit(shape, tuple(boxes)):
        raise ReloomError(f"{where}: the chunks of {key} overlap or leave a gap in its shape {list(shape)}.")
    found += own
    whole = _Chunks(shape, dtype, tuple([starts for starts, _ in boxes]), tuple(own))
    # Otherwise each cut or cast of a plan would make a new object for each of hundreds of ranks.
    is_fine = len(own) >= _MANY_CHUNKS and len(shape) <= 2
    return Deferred(shape, dtype, whole, (0,) * len(shape)) if is_fine else whole()


def _box(chunk: Object | None, where: object) -> Box:
    fields = chunk.fields if chunk else {}
    return _size(fields.get("offsets"), where), _size(fields.get("sizes"), where)


def _size(value: Any, where: object) -> Shape:
    return checked_shape(value.args[0] if isinstance(value, Object) and value.args else value, where)
