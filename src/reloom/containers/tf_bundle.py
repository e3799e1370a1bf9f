"""TensorFlow's tensor bundle: `PREFIX.index` says where in `PREFIX.data-*` each variable lies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from reloom.containers.tf_messages import message, parse
from reloom.containers.tf_table import masked, read_table, table_bytes, unmasked
from reloom.errors import ReloomError
from reloom.storage.location import Location
from reloom.tensor.boxes import Shape, tile_exactly
from reloom.tensor.checks import Checksum
from reloom.tensor.dtypes import BY_NAME
from reloom.tensor.lazy import Tensor, Tile, mosaic
from reloom.tensor.output import OutputFile, Payload, Trailer
from reloom.tensor.stored import checked_shape, stored

_VERSION = 1
_NAMES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    19: "float16",
}
_DTYPES = {number: BY_NAME[name] for number, name in _NAMES.items()}
_NUMBERS = {dtype: number for number, dtype in _DTYPES.items()}
_WHOLE_AXIS = -1


@dataclass
class Bundle:
    shards: int
    tensors: dict[str, Tensor] = field(default_factory=dict)
    checksums: dict[str, list[Checksum]] = field(default_factory=dict)  # one for each piece of a variable
    others: list[str] = field(default_factory=list)  # variables that are not numbers, such as strings


def read_bundle(index: Location) -> Bundle:
    return _Reader(index).read()


def data_file(prefix: str, shard: int, shards: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


class _Reader:
    def __init__(self, index: Location) -> None:
        self.index, self.table = index, read_table(index)
        header = parse("Header", self.table.pop(b"", b""), index)
        if header.shards < 1:
            raise ReloomError(f"{index} has no header: it is not a checkpoint in TensorFlow's V2 format.")
        if header.byte_order:
            raise ReloomError(f"{index} is not little-endian.")
        if header.version.min_consumer > _VERSION:
            raise ReloomError(f"{index} needs a reader of format version {header.version.min_consumer}.")
        self.bundle = Bundle(header.shards)
        self.ranges: dict[Location, list[tuple[int, int, str]]] = {}

    def read(self) -> Bundle:
        # The key of a piece of a partitioned variable starts with a zero byte.
        for key in [key for key in self.table if key[0]]:
            name = key.decode(errors="surrogateescape")
            entry = parse("Entry", self.table.pop(key), f"{self.index}: {name}")
            if entry.dtype in _DTYPES:
                self.bundle.checksums[name] = []
                self.bundle.tensors[name] = (
                    self.joined(name, key, entry) if entry.slices else self.piece(name, entry)
                )
            else:
                self.bundle.others.append(name)
        if self.table and not self.bundle.others:
            raise ReloomError(
                f"{self.index} is damaged: it has pieces that belong to no variable.", code="damaged"
            )
        for file, ranges in self.ranges.items():
            _require_apart_and_inside(file, sorted(ranges))
        return self.bundle

    def shape(self, name: str, entry: Any) -> Shape:
        return checked_shape([dim.size for dim in entry.shape.dims], f"{self.index}: {name}")

    def piece(self, name: str, entry: Any) -> Tensor:
        if not 0 <= entry.shard < self.bundle.shards or entry.offset < 0:
            raise ReloomError(f"{self.index} is damaged: {name} lies outside the data files.", code="damaged")
        prefix = self.index.name.removesuffix(".index")
        file = self.index.parent / data_file(prefix, entry.shard, self.bundle.shards)
        tensor = stored(file, entry.offset, self.shape(name, entry), _DTYPES[entry.dtype])
        if tensor.nbytes != entry.size:
            raise ReloomError(
                f"{self.index} is damaged: {name} has the shape {list(tensor.shape)}, but {entry.size:,} bytes.",
                code="damaged",
            )
        if tensor.size:
            self.ranges.setdefault(file, []).append((entry.offset, entry.offset + entry.size, name))
            check = Checksum(f"{file}: {name}", tensor, "crc32c", unmasked(entry.crc))
            self.bundle.checksums[name].append(check)
        return tensor

    def joined(self, name: str, key: bytes, entry: Any) -> Tensor:
        shape = self.shape(name, entry)
        tiles: list[Tile] = []
        for cut in entry.slices:
            extents = [(e.start, e.length if e.HasField("length") else _WHOLE_AXIS) for e in cut.extents]
            value = self.table.pop(_piece_key(key, extents), None) if len(extents) == len(shape) else None
            if value is None:
                raise ReloomError(f"{self.index} is damaged: a piece of {name} is missing.", code="damaged")
            piece = parse("Entry", value, f"{self.index}: {name}")
            sizes = [size if n == _WHOLE_AXIS else n for (_, n), size in zip(extents, shape, strict=True)]
            if piece.dtype != entry.dtype or list(self.shape(name, piece)) != sizes:
                raise ReloomError(
                    f"{self.index} is damaged: a piece of {name} has another shape or dtype.", code="damaged"
                )
            tiles.append((tuple(start for start, _ in extents), self.piece(name, piece)))
        if not tile_exactly(shape, [(starts, tile.shape) for starts, tile in tiles]):
            raise ReloomError(
                f"{self.index} is damaged: the pieces of {name} overlap or leave a gap.", code="damaged"
            )
        return mosaic(shape, _DTYPES[entry.dtype], tiles)


def _piece_key(name: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + name + b"\0\1" + rank + b"".join(_ordered(number) for pair in extents for number in pair)


def _ordered(number: int) -> bytes:
    """Gives a signed number in the fewest bytes that sort as it does. Its length is flipped into the top bits."""
    length = max(number, ~number).bit_length() // 7 + 1
    marked = number % (1 << 8 * length) ^ ((1 << length) - 1) << 7 * length
    return marked.to_bytes(length, "big")


def _require_apart_and_inside(file: Location, ranges: list[tuple[int, int, str]]) -> None:
    for (_, end, first), (start, _, second) in pairwise(ranges):
        if start < end:
            raise ReloomError(f"{file}: {second} overlaps {first}.")
    needed, size = ranges[-1][1], file.size()
    if needed > size:
        raise ReloomError(
            f"{file} is cut short: its tensors need {needed:,} bytes, and it has {size:,}.", code="damaged"
        )


def bundle_files(prefix: str, shards: Sequence[Mapping[str, Tensor]]) -> list[OutputFile]:
    """Gives a data file for each of `shards`, then the index."""
    files, payloads = [], []
    entries: dict[bytes, dict[str, Any]] = {}
    for number, shard in enumerate(shards):
        parts = [Payload(tensor, "crc32c") for tensor in shard.values()]
        offset = 0
        for name, tensor in shard.items():
            if tensor.dtype not in _NUMBERS:
                raise ReloomError(
                    f"{name} is {tensor.dtype.name}, which a TensorFlow checkpoint cannot hold."
                )
            entries[name.encode()] = {
                "dtype": _NUMBERS[tensor.dtype],
                "shape": {"dims": [{"size": size} for size in tensor.shape]},
                "shard": number,
                "offset": offset,
                "size": tensor.nbytes,
            }
            offset += tensor.nbytes
        files.append(OutputFile(data_file(prefix, number, len(shards)), parts))
        payloads += parts
    render = partial(_index, entries, len(shards))
    index = Trailer(len(render([0] * len(payloads))), payloads, render)
    return [*files, OutputFile(f"{prefix}.index", [index])]


def _index(entries: Mapping[bytes, Mapping[str, Any]], shards: int, crcs: Sequence[int]) -> bytes:
    table = {b"": message("Header")(shards=shards, version={"producer": _VERSION}).SerializeToString()}
    for (key, fields), crc in zip(entries.items(), crcs, strict=True):
        table[key] = message("Entry")(**fields, crc=masked(crc)).SerializeToString()
    return table_bytes(table)
