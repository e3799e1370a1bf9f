"""GGUF: typed keys, a record for each tensor, and then the tensors, each aligned.

The `gguf` package maps its file and trusts its counts, so the header is parsed here.
"""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import Any

import numpy as np

from reloom.errors import ReloomError
from reloom.quant.ggml import GgmlTensor, type_numbered
from reloom.storage.location import Location
from reloom.tensor.dtypes import BYTE
from reloom.tensor.output import OutputFile, Part, Payload
from reloom.tensor.stored import MAX_NAME_LENGTH, checked_shape, stored

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 100_000_000
MAX_KEYS = 1 << 16
MAX_RECORDS = 1 << 17
MAX_ITEMS = 1 << 21  # in all arrays together; Gemma's tokenizer has 1.3 million
SPLIT = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf")

_ALIGNMENT = 32
_AXES = 4
_NAME_BYTES = 63
_TEXT, _ARRAY = 8, 9
_NUMBERS = {
    number: np.dtype(f"<{code}") for number, code in zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True)
}
_TYPE_OF = {dtype: number for number, dtype in _NUMBERS.items()}
_COUNT = struct.Struct("<Q")
_TEXTS_AT_ONCE = 4096  # Joining takes 80 bytes for each part.
_SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


@dataclass(frozen=True)
class Gguf:
    """A key's value is a number, a truth value, a text, a list of texts or a NumPy array.

    In writing, an `int` is 32 bits without a sign and a `float` is float32. NumPy's scalars keep their types.
    """

    keys: dict[str, Any]
    tensors: dict[str, GgmlTensor]


def is_gguf(file: Location) -> bool:
    return file.head(len(MAGIC)) == MAGIC


def as_read(value: Any) -> Any:
    """Gives a key's value as a file gives it back. A float32 becomes the shortest decimal that rounds to it."""
    if isinstance(value, float | np.float32) and not isinstance(value, np.float64):
        with np.errstate(over="ignore"):
            return float(str(np.float32(value)))
    return value.item() if isinstance(value, np.generic) else value


class _Header:
    """Reads on through a file's start, in requests that double in size."""

    def __init__(self, file: Location) -> None:
        self.file, self.size, self.data, self.at, self.items = file, file.size(), b"", 0, 0

    def take(self, length: int) -> bytes:
        start, self.at = self.at, self.at + length
        if self.at > len(self.data):
            if self.at > self.size:
                raise self.damage(
                    f"is cut short: its header needs {self.at:,} bytes, and it has {self.size:,}"
                )
            self.require_within(self.at, MAX_HEADER_BYTES, "bytes of header")
            stop = min(max(self.at, 2 * len(self.data), 1 << 16), self.size, MAX_HEADER_BYTES)
            self.data += self.file.read(len(self.data), stop - len(self.data))
        return self.data[start : self.at]

    def number(self, length: int) -> int:
        return int.from_bytes(self.take(length), "little")

    def text(self) -> str:
        return self.take(self.number(8)).decode(errors="replace")

    def name(self) -> str:
        self.require_within(len(name := self.text()), MAX_NAME_LENGTH, "characters in a name")
        return name

    def value(self, key: str) -> Any:
        kind, count = self.number(4), None
        if kind == _ARRAY:
            kind, count = self.number(4), self.number(8)
            self.items = self.require_within(self.items + count, MAX_ITEMS, "items in its arrays")
        if kind == _TEXT:
            return self.text() if count is None else [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self.damage(f"gives {key} the unknown type {kind}")
        values = np.frombuffer(
            self.take(_NUMBERS[kind].itemsize * (1 if count is None else count)), _NUMBERS[kind]
        )
        return as_read(values[0]) if count is None else values

    def require_within(self, count: int, most: int, what: str) -> int:
        if count > most:
            raise ReloomError(f"{self.file} claims {count:,} {what}; the limit is {most:,}.", code="limit")
        return count

    def damage(self, problem: str) -> ReloomError:
        return ReloomError(f"{self.file} {problem}.", code="damaged")


def read_gguf(file: Location) -> Gguf:
    header = _Header(file)
    if header.take(len(MAGIC)) != MAGIC:
        raise header.damage("is not a GGUF file")
    if (version := header.number(4)) not in (2, 3):
        what = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise ReloomError(f"{file} is {what}. reloom reads little-endian GGUF of versions 2 and 3.")
    records = header.require_within(header.number(8), MAX_RECORDS, "tensors")
    keys: dict[str, Any] = {}
    for _ in range(header.require_within(header.number(8), MAX_KEYS, "keys")):
        if (key := header.name()) in keys:
            raise header.damage(f"has the key {key} twice")
        keys[key] = header.value(key)
    listed = []
    for _ in range(records):
        name, axes = header.name(), header.require_within(header.number(4), _AXES, "axes for a tensor")
        shape = checked_shape([header.number(8) for _ in range(axes)][::-1], file)
        listed.append((name, shape, header.number(4), header.number(8)))
    return Gguf(keys, _tensors(header, listed, keys.get("general.alignment", _ALIGNMENT)))


def _tensors(
    header: _Header, listed: Sequence[tuple[str, tuple[int, ...], int, int]], alignment: object
) -> dict[str, GgmlTensor]:
    if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 1:
        raise header.damage("has an alignment that is no power of two")
    start, end, tensors = header.at + -header.at % alignment, 0, {}
    kinds = {number: type_numbered(number) for number in {number for _, _, number, _ in listed}}
    for name, shape, number, offset in listed:
        if (kind := kinds[number]) is None:
            raise ReloomError(f"{header.file}: {name} has ggml's type {number}, which reloom does not read.")
        if name in tensors:
            raise header.damage(f"holds the tensor {name} twice")
        if not shape or not all(shape) or shape[-1] % kind.block_size:
            raise header.damage(f"gives {name} the shape {list(shape)}, which {kind.name} cannot have")
        if offset != end + -end % alignment:
            raise header.damage(f"has {name} at {offset:,}, which is not where the tensor before it ends")
        rows = (prod(shape[:-1]), kind.row_bytes(shape[-1]))
        data = stored(header.file, start + offset, shape if kind.dtype else rows, kind.dtype or BYTE)
        tensors[name], end = GgmlTensor(kind, shape, data), offset + data.nbytes
    # llama.cpp needs no padding after the last tensor, or after a header with none.
    needed = start + end if tensors else header.at
    if not needed <= header.size <= needed + -needed % alignment:
        problem = "is cut short" if needed > header.size else "has stray bytes at its end"
        raise header.damage(f"{problem}: it needs {needed:,} bytes, and has {header.size:,}")
    return tensors


def read_splits(file: Location) -> Gguf:
    """Gives all that a file and the other splits of its model hold."""
    own, named = read_gguf(file), SPLIT.fullmatch(file.name)
    count = own.keys.get("split.count", 1)
    if type(count) is int and count <= 1:
        return own
    if type(count) is not int or not named or int(named[3]) != count:
        raise ReloomError(
            f"{file} is one of several splits, so its name must end as in -00001-of-00002.gguf."
        )
    keys: dict[str, Any] = {}
    tensors: dict[str, GgmlTensor] = {}
    for number in range(count):
        if not (other := file.parent / _split_name(named[1], number, count)).is_file():
            raise ReloomError(f"{other} is missing, and {file.name} is only one split.", code="damaged")
        split = own if other == file else read_gguf(other)
        stated = [split.keys.get(key) for key in _SPLIT_KEYS]
        is_in_place = all(type(each) is int for each in stated) and stated[:2] == [number, count]
        if not is_in_place or tensors.keys() & split.tensors.keys():
            raise ReloomError(f"{other} is not split {number + 1} of this model.", code="damaged")
        keys, tensors = keys or split.keys, tensors | split.tensors
    if keys["split.tensors.count"] != len(tensors):
        raise ReloomError(
            f"The splits of {file} hold {len(tensors):,} tensors, but should hold {keys['split.tensors.count']:,}.",
            code="damaged",
        )
    return Gguf(keys, tensors)


def gguf_files(stem: str, content: Gguf, most: int | None = None) -> list[OutputFile]:
    """Gives one file, or splits that each have at most `most` bytes of tensors, unless one tensor has more.

    None is marked to be written last: that is for small files, which come after the source has been verified.
    """
    groups: list[dict[str, GgmlTensor]] = [{}]
    size = 0
    for name, tensor in content.tensors.items():
        if most and size and size + tensor.data.nbytes > most:
            groups.append({})
            size = 0
        groups[-1][name], size = tensor, size + tensor.data.nbytes
    if len(groups) == 1:
        return [OutputFile(f"{stem}.gguf", gguf_parts(content))]
    files = []
    for number, tensors in enumerate(groups):
        place = np.uint16(number), np.uint16(len(groups)), np.int32(len(content.tensors))
        keys = ({} if number else content.keys) | dict(zip(_SPLIT_KEYS, place, strict=True))
        name = _split_name(stem, number, len(groups))
        files.append(OutputFile(name, gguf_parts(Gguf(keys, tensors))))
    return files


def _split_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number + 1:05}-of-{count:05}.gguf"


def gguf_parts(content: Gguf) -> list[Part]:
    header = bytearray(MAGIC + struct.pack("<IQQ", 3, len(content.tensors), len(content.keys)))
    for key, value in content.keys.items():
        header += _texts([key]) + _typed(key, value)
    parts: list[Part] = []
    offset = 0
    for name, tensor in content.tensors.items():
        if len(name.encode()) > _NAME_BYTES or len(tensor.shape) > _AXES:
            raise ReloomError(f"llama.cpp loads no tensor with the name {name} and {len(tensor.shape)} axes.")
        sizes = tensor.shape[::-1]
        header += _texts([name]) + struct.pack(
            f"<I{len(sizes)}QIQ", len(sizes), *sizes, tensor.kind.number, offset
        )
        padding = bytes(-tensor.data.nbytes % _ALIGNMENT)
        parts += [Payload(tensor.data), *([padding] if padding else [])]
        offset += tensor.data.nbytes + len(padding)
    return [bytes(header + bytes(-len(header) % _ALIGNMENT)), *parts]


def _texts(texts: Sequence[str]) -> bytes:
    data = [text.encode("utf-8", "replace") for text in texts]
    return b"".join(chain.from_iterable(zip(map(_COUNT.pack, map(len, data)), data, strict=True)))


def _typed(key: str, value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _TEXT) + _texts([value])
    if isinstance(value, list):
        parts = (
            _texts(value[first : first + _TEXTS_AT_ONCE]) for first in range(0, len(value), _TEXTS_AT_ONCE)
        )
        return b"".join([struct.pack("<IIQ", _ARRAY, _TEXT, len(value)), *parts])
    if type(value) is int and not 0 <= value < 1 << 32:
        raise ReloomError(f"{key} would be {value:,}, which is beyond the 32 bits that GGUF has for it.")
    plain: Mapping[type, Any] = {int: np.uint32, float: np.float32}
    values = np.asarray(value, plain.get(type(value)))
    kind = struct.pack("<I", _TYPE_OF[values.dtype])
    return (
        struct.pack("<I", _ARRAY) + kind + _COUNT.pack(len(values)) if values.ndim else kind
    ) + values.tobytes()
