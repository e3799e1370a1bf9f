"""Writes pickles that name a framework's classes, without that framework being installed."""

import pickle
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from reloom.containers.inert import Global, Object, Persistent
from reloom.tensor.output import Part, Payload

_MOST_SPELLINGS = 1 << 15


@dataclass(slots=True)
class Rows:
    """Stands for the items that `build` makes of each row of text, whole numbers and tuples of whole numbers.

    `build` must use each value once, in order, whatever it is. Then most rows are pickled by filling in a template.
    """

    build: Callable[..., list[Any]]
    rows: Iterable[tuple[Any, ...]]


@dataclass(frozen=True)
class Entries:
    """A dict, as a list of its keys and values in turn."""

    items: list[Any]


class _Hole:
    pass


def pickle_bytes(value: Any) -> bytes:
    """Writes protocol 2, in the opcodes that torch's weights-only reader accepts."""
    pickler = _Pickler(2)
    pickler.save(value)
    pickler.out += pickle.STOP
    pickler.memo.clear()
    return bytes(pickler.out)


def pickle_parts(value: Any) -> list[Part]:
    """Writes protocol 4, in which `bytes` and each `Payload` are stored inline."""
    pickler = _Pickler(4)
    pickler.save(value)
    return [*pickler.parts, bytes(pickler.out + pickle.STOP)]


class _Pickler:
    def __init__(self, protocol: int) -> None:
        self.out = bytearray(pickle.PROTO + bytes([protocol]))
        self.parts: list[Part] = []
        self.memo: dict[str | Global, bytes] = {}
        self.spellings = _Spellings(self.memo)
        self.templates: dict[Callable[..., list[Any]], list[bytes]] = {}
        self.holes: list[int] = []

    def save(self, value: Any) -> None:
        out = self.out
        match value:
            case Rows():
                self.save_rows(value)
            case None:
                out += pickle.NONE
            case bool():
                out += pickle.NEWTRUE if value else pickle.NEWFALSE
            case int():
                out += _integer(value)
            case str() | Global():
                out += self.memo.get(value) or _defined(value, self.memo)
            case tuple():
                self.save_marked(value, pickle.TUPLE)
            case Object():
                self.save(value.maker)
                self.save(value.args)
                out += pickle.NEWOBJ if value.is_instance else pickle.REDUCE
                if value.items:
                    self.save_items(value.items)
                if value.state is not None:
                    self.save(value.state)
                    out += pickle.BUILD
            case dict():
                out += pickle.EMPTY_DICT
                self.save_items(value)
            case list():
                out += pickle.EMPTY_LIST
                self.save_marked(value, pickle.APPENDS)
            case float():
                out += pickle.BINFLOAT + struct.pack(">d", value)
            case Persistent():
                self.save(value.key)
                out += pickle.BINPERSID
            case bytes() | Payload():
                self.parts += [bytes(out + pickle.BINBYTES8 + struct.pack("<Q", len(value))), value]
                out.clear()
            case Entries():
                out += pickle.EMPTY_DICT
                self.save_marked(value.items, pickle.SETITEMS)
            case _Hole():
                self.holes.append(len(out))
            case _:
                raise TypeError(f"cannot pickle a {type(value).__name__}")

    def save_items(self, items: dict[Any, Any]) -> None:
        self.save_marked([item for pair in items.items() for item in pair], pickle.SETITEMS)

    def save_marked(self, items: list[Any] | tuple[Any, ...], closing: bytes) -> None:
        self.out += pickle.MARK
        for item in items:
            self.save(item)
        self.out += closing

    def save_rows(self, rows: Rows) -> None:
        out, spelt, template = self.out, self.spellings.__getitem__, self.templates.get(rows.build)
        for row in rows.rows:
            if template:
                template[1::2] = map(spelt, row)
                out += b"".join(template)
            else:
                for item in rows.build(*row):  # this defines the names that the template refers to
                    self.save(item)
                template = self.templates[rows.build] = self.template(rows.build(*[_Hole()] * len(row)))

    def template(self, items: list[Any]) -> list[bytes]:
        """Gives the fixed bytes, with a place for a value between each two."""
        self.holes = [start := len(self.out)]
        for item in items:
            self.save(item)
        pieces = [self.out[left:right] for left, right in pairwise([*self.holes, len(self.out)])]
        del self.out[start:]
        return [part for piece in pieces for part in (b"", bytes(piece))][1:]


class _Spellings(dict[Any, bytes]):
    """The bytes for a value of a row. Most values recur, and then cost one look-up."""

    def __init__(self, memo: dict[str | Global, bytes]) -> None:
        self._memo = memo

    def __missing__(self, value: str | int | tuple[int, ...]) -> bytes:
        if isinstance(value, int):
            spelt = _integer(value)
        elif isinstance(value, tuple):
            spelt = b"(%bt" % b"".join(map(self.__getitem__, value))  # These are MARK and TUPLE.
        elif not (spelt := self._memo.get(value, b"")):
            return _defined(value, self._memo)
        if len(self) >= _MOST_SPELLINGS:
            self.clear()
        self[value] = spelt
        return spelt


def _defined(name: str | Global, memo: dict[str | Global, bytes]) -> bytes:
    if isinstance(name, Global):
        spelt = pickle.GLOBAL + f"{name.module}\n{name.name}\n".encode()
    else:
        text = name.encode(errors="surrogatepass")
        spelt = pickle.BINUNICODE + len(text).to_bytes(4, "little") + text
    index = len(memo).to_bytes(4, "little")
    memo[name] = pickle.LONG_BINGET + index
    return spelt + pickle.LONG_BINPUT + index


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return pickle.BININT1 + bytes([value])
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    digits = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    return pickle.LONG1 + bytes([len(digits)]) + digits
