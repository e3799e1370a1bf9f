"""torch.distributed.checkpoint: `.metadata` lists each tensor's chunks, which are torch zips laid end to end."""

import pickle
import pickletools
import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from math import prod
from typing import Any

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
from reloom.tensor.boxes import Shape, tile_exactly
from reloom.tensor.checks import Checksum, Region
from reloom.tensor.dtypes import DType
from reloom.tensor.lazy import Tensor, Tile, mosaic
from reloom.tensor.stored import Deferred, checked_shape, is_count

METADATA = ".metadata"
MAX_METADATA_OPCODES = 150_000_000  # Megatron takes about 125 a chunk, and optimizer state has chunks too
_QUICKLY_READ_BYTES = 4 << 20
_SAMPLE_BYTES = 256 << 10


@dataclass(frozen=True)
class Item:
    """One torch zip inside a data file."""

    file: Location
    offset: int
    length: int

    def open(self) -> TorchFile:
        return read_torch_zip(self.file, self.offset, self.length)


@dataclass(frozen=True)
class Chunk:
    """Part of a tensor. Calling it gives the values; running it is the `Check` of its checksums."""

    key: str
    item: Item
    shape: Shape
    dtype: DType

    @cached_property
    def _opened(self) -> tuple[Tensor, list[Checksum]]:
        saved = self.item.open()
        found = saved.content
        if not isinstance(found, Tensor) or (found.dtype, found.size) != (self.dtype, prod(self.shape)):
            raise ReloomError(f"{self.item.file}: a chunk of {self.key} is not what {METADATA} says it is.")
        return found.reshape(self.shape), saved.checksums(of=[found])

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
class Dcp:
    tensors: dict[str, Tensor]
    objects: dict[str, Item]
    chunks: list[Chunk]
    skipped: list[str]


def read_dcp(folder: Location, skip: Callable[[str], bool]) -> Dcp:
    """Only `.metadata` is read. Keys that `skip` accepts are listed and not examined."""
    where = folder / METADATA
    if (size := where.size()) > MAX_PICKLE_BYTES:
        raise ReloomError(
            f"{where} has a pickle of {size:,} bytes; the limit is {MAX_PICKLE_BYTES:,}.", code="limit"
        )
    if size > _QUICKLY_READ_BYTES:
        _refuse_early(where, size)
    match unpickle(where.open(), where, max_opcodes=MAX_METADATA_OPCODES):
        case Object(fields={"state_dict_metadata": dict(entries), "storage_data": dict(places)}):
            items = _items(folder, places, skip)
        case _:
            raise ReloomError(f"{where} is not the metadata of a torch distributed checkpoint.")
    _require_apart(items.values())
    result = Dcp({}, {}, [], [])
    for key, entry in entries.items():
        if not isinstance(key, str) or not isinstance(entry, Object):
            raise ReloomError(f"{where} is damaged: an entry is malformed.", code="damaged")
        if skip(key):
            result.skipped.append(key)
        elif entry.kind.endswith(".BytesStorageMetadata") and (key, None) in items:
            result.objects[key] = items[key, None]
        else:
            result.tensors[key] = _assemble(where, key, entry, items, result.chunks)
    if unlisted := [key for key, starts in items if starts is not None and key not in result.tensors]:
        raise ReloomError(
            f"{where} is damaged: it places chunks of {some(unlisted, 1)}, but has no such tensor.",
            code="damaged",
        )
    return result


def _refuse_early(where: Location, size: int) -> None:
    """What its two ends show of a file that would take minutes to read."""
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


def _require_apart(items: Iterable[Item]) -> None:
    ranges = sorted((item.file.path, item.offset, item.length, item.file) for item in items)
    for (path, start, length, file), (next_path, next_start, *_) in pairwise(ranges):
        if path == next_path and next_start < start + length:
            raise ReloomError(f"{file}: two chunks share the bytes at {next_start:,}.")


def _items(
    folder: Location, places: dict[Any, Any], skip: Callable[[str], bool]
) -> dict[tuple[str, Shape | None], Item]:
    @cache
    def data_file(name: str) -> tuple[Location, int]:
        file = folder / posixpath.normpath(name)  # so that no file has two names
        return file, file.size()

    items = {}
    for index, place in places.items():
        match index, place:
            case Object(fields={"fqn": str(key)}), _ if skip(key):
                continue
            case Object(fields={"fqn": str(key)}), Object(
                fields={"relative_path": str(name), "offset": offset, "length": length}
            ) if is_count(offset) and is_count(length):
                file, size = data_file(name)
            case _:
                raise ReloomError(
                    f"{folder / METADATA} is damaged: a chunk's place is malformed.", code="damaged"
                )
        if place.fields.get("transform_descriptors"):
            raise ReloomError(
                f"{file}: {key} is compressed or otherwise transformed, which reloom does not read."
            )
        if offset + length > size:
            raise ReloomError(
                f"{file} is cut short: {key} needs {offset + length:,} bytes, and it has {size:,}.",
                code="damaged",
            )
        starts = index.fields.get("offset")
        identity = (key, None if starts is None else _size(starts, file))
        if identity in items:
            raise ReloomError(f"{folder / METADATA} lists a chunk of {key} twice.")
        items[identity] = Item(file, offset, length)
    return items


def _assemble(
    where: Location, key: str, entry: Object, items: dict[tuple[str, Shape | None], Item], found: list[Chunk]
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
    tiles: list[Tile] = []
    empty: list[Shape] = []
    for chunk in chunks:
        fields = chunk.fields if isinstance(chunk, Object) else {}
        starts, sizes = _size(fields.get("offsets"), where), _size(fields.get("sizes"), where)
        if not all(sizes) and all(shape):  # a rank that got no rows; several may name the same place
            empty.append(starts)
            continue
        item = items.pop((key, starts), None)
        if item is None or not len(starts) == len(sizes) == len(shape):
            raise ReloomError(f"{where}: the chunk of {key} at {list(starts)} is missing or listed twice.")
        found.append(Chunk(key, item, sizes, dtype))
        tiles.append((starts, Deferred(sizes, dtype, found[-1], (0,) * len(sizes))))
        if tiles[-1][1].nbytes > item.length:
            raise ReloomError(
                f"{where}: the chunk of {key} at {list(starts)} is larger than its stored bytes."
            )
    for starts in empty:
        items.pop((key, starts), None)
    if not tile_exactly(shape, [(starts, tile.shape) for starts, tile in tiles]):
        raise ReloomError(f"{where}: the chunks of {key} overlap or leave a gap in its shape {list(shape)}.")
    return mosaic(shape, dtype, tiles)


def _size(value: Any, where: object) -> Shape:
    return checked_shape(value.args[0] if isinstance(value, Object) and value.args else value, where)
