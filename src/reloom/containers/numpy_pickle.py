"""NumPy arrays inside a pickle, as lazy tensors. Paddle and OneFlow both store their weights so."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from reloom.containers.inert import Blob, Global, Object
from reloom.errors import ReloomError
from reloom.storage.location import ByteSource, InMemory, Location
from reloom.tensor.boxes import dense_strides
from reloom.tensor.dtypes import BY_NAME, BYTE, Array, DType, raw
from reloom.tensor.lazy import BLOCK_BYTES, Tensor
from reloom.tensor.output import Payload
from reloom.tensor.stored import checked_shape, strided

_MODULES = ("numpy.core.multiarray", "numpy._core.multiarray")  # NumPy 2 reads both, NumPy 1 the first
_DTYPES = {dtype.str[1:]: dtype for dtype in BY_NAME.values() if dtype.isbuiltin == 1}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_PAGE = 2048  # bytes of text per entry of its index
_STEP = 1 << 17  # bytes decoded at once; the temporaries fit in a core's cache


def is_array(value: object) -> bool:
    return _is_call(value, "_reconstruct")


def is_scalar(value: object) -> bool:
    return _is_call(value, "scalar")


def _is_call(value: object, name: str) -> bool:
    return isinstance(value, Object) and value.kind in [f"{module}.{name}" for module in _MODULES]


class Arrays:
    """Reads the arrays of one file's pickle. `relabelled` names dtypes that stand for others there."""

    def __init__(self, file: Location, relabelled: dict[DType, DType] | None = None) -> None:
        self._file, self._relabelled = file, relabelled or {}
        self._short_texts: dict[str, InMemory] = {}  # a pickle may refer to one text any number of times

    def tensor(self, array: Object, name: str) -> Tensor:
        where = f"{self._file}: {name}"
        match array.state:
            case (1, shape, Object(maker=Global("numpy", "dtype")) as described, bool(is_fortran), data):
                shape, dtype = checked_shape(shape, where), _dtype(described, where)
            case _:
                raise ReloomError(f"{where} is damaged: its array's record is malformed.", code="damaged")
        size = prod(shape) * dtype.itemsize
        source, offset = self._bytes(data, size, where)
        strides = dense_strides(shape[::-1])[::-1] if is_fortran else dense_strides(shape)
        return strided(source, offset, size, shape, strides, self._relabelled.get(dtype, dtype))

    def _bytes(self, data: Any, size: int, where: str) -> tuple[ByteSource, int]:
        match data:  # protocol 2 has no opcode for bytes
            case Object(maker=Global("_codecs", "encode"), args=(text, "latin1")):
                data = text
            case Object(maker=Global("__builtin__" | "builtins", "bytes"), args=()):
                data = ""
        match data:
            case Blob(offset, length, False) if length == size:
                return self._file, offset
            case Blob(offset, length, True) if size <= length <= 2 * size:
                return Latin1Text(self._file, offset, length, size), 0
            case str() if len(data) == size:
                if data not in self._short_texts:
                    self._short_texts[data] = InMemory(_latin1(data, where))
                return self._short_texts[data], 0
        raise ReloomError(
            f"{where} is damaged: it does not hold the {size:,} bytes that its shape needs.", code="damaged"
        )


def _dtype(described: Object, where: str) -> DType:
    match described.args, described.state:
        case (str(code), *_), (_, "<" | "|" | "=", *_) if code in _DTYPES:
            return _DTYPES[code]
        case (str(code), *_), _ if code.startswith("O"):
            raise ReloomError(f"{where} is an array of Python objects, not of numbers.")
        case _, (_, ">", *_):
            raise ReloomError(f"{where} is not little-endian.")
        case (str(code), *_), _:
            raise ReloomError(f"{where} has the NumPy dtype {code[:20]}, which reloom does not read.")
    raise ReloomError(f"{where} is damaged: its dtype's record is malformed.", code="damaged")


def _latin1(text: str, where: object) -> bytes:
    try:
        return text.encode("latin-1")
    except UnicodeEncodeError:
        raise ReloomError(
            f"{where} is damaged: an array's text does not stand for bytes.", code="damaged"
        ) from None


@dataclass(frozen=True)
class Latin1Text:
    """`size` bytes stored as one character each, in `length` bytes of UTF-8."""

    file: Location
    offset: int
    length: int
    size: int

    def __str__(self) -> str:
        return str(self.file)

    @cached_property
    def _characters_before(self) -> Array:
        """Counts them for each page, and for the end. With it, any range is decoded without all that precedes it."""
        counts = [np.zeros(1, np.uint16)]
        for start in range(0, self.length, BLOCK_BYTES):
            block = np.empty(min(BLOCK_BYTES, self.length - start), BYTE)
            self.file.read_ranges([(self.offset + start, raw(block))])
            leads = np.bitwise_count(np.packbits(block.view(np.int8) >= -64))  # all but 0b10xxxxxx
            counts.append(np.add.reduceat(leads, np.arange(0, len(leads), _PAGE // 8), dtype=np.uint16))
        pages = np.concatenate(counts)
        if (pages[1:-1] < _PAGE // 2).any():  # or a short range could span any amount of text
            raise ReloomError(f"{self} is damaged: an array's text does not stand for bytes.", code="damaged")
        before = np.cumsum(pages, dtype=np.int64)
        if before[-1] != self.size:
            raise ReloomError(
                f"{self} is damaged: an array holds {before[-1]:,} bytes, not {self.size:,}.", code="damaged"
            )
        return before

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        for offset, buffer in ranges:
            for done in range(0, len(buffer), _STEP):
                self._decode(offset + done, np.frombuffer(buffer[done : done + _STEP], BYTE))

    def _decode(self, start: int, out: Array) -> None:
        """It uses NumPy: Python's decoder holds the GIL, and mispredicts a branch at every other byte of weights."""
        before = self._characters_before
        first, last = int(before.searchsorted(start, "right")) - 1, int(before.searchsorted(start + len(out)))
        # A page may begin with the second byte of a character, and end with the first.
        text = np.zeros(min(last * _PAGE, self.length) - first * _PAGE + 1, BYTE)
        self.file.read_ranges([(self.offset + first * _PAGE, raw(text)[: self.length - first * _PAGE])])
        here, following, is_second = text[:-1], text[1:], text.view(np.int8) < -64
        has_second = (here & 0xFE) == 0xC2
        skipped = start - int(before[first])
        places = np.flatnonzero(~is_second[:-1])[skipped : skipped + len(out)]
        is_sound = np.array_equal(has_second, is_second[1:]) and np.array_equal(has_second, here >= 0xC0)
        if not is_sound or len(places) != len(out) or (is_second[0] and not first):
            raise ReloomError(f"{self} is damaged: an array's text does not stand for bytes.", code="damaged")
        # U+0080 to U+00BF are C2 and the byte itself; U+00C0 to U+00FF are C3 and the byte less 64.
        values = here + has_second.view(BYTE) * (following + (here & 1) * 64 - here)
        np.take(values, places, out=out, mode="wrap")


def array_record(tensor: Tensor, dtype: DType) -> Object:
    """Gives what NumPy pickles for the bytes of `tensor` as an array of `dtype`, which must be one of its own."""
    order = "<" if dtype.itemsize > 1 else "|"
    described = Object(
        Global("numpy", "dtype"), (_CODES[dtype], False, True), (3, order, None, None, None, -1, -1, 0)
    )
    return Object(
        Global(_MODULES[0], "_reconstruct"),
        (Global("numpy", "ndarray"), (0,), b"b"),
        (1, tensor.shape, described, False, Payload(tensor)),
    )
