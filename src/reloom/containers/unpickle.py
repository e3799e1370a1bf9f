"""The one pickle reader. It interprets opcodes into inert records, so nothing can be imported or called.

`pickle.Unpickler` is not used: even with `find_class` closed, a few bytes make it allocate gigabytes,
and it cannot skip over an array that is stored inline.

The lists, tuples and dicts that come out may share parts or contain themselves. Match on them and test their
types; never print, hash or walk one without a bound. An `Object` is opaque to all of these.
"""

import os
import pickletools
import struct
from collections.abc import Callable
from typing import Any, BinaryIO, NoReturn

from reloom.containers.inert import Blob, Global, Object, Persistent
from reloom.errors import ReloomError

MAX_OPCODES = 20_000_000  # a tensor takes about 35
MAX_INLINE_TEXT = 1 << 16  # longer text stays in the stream as a Blob
_MAX_LINE = 1024

_CODES = {opcode.name: opcode.code.encode("latin-1") for opcode in pickletools.opcodes}


def unpickle(
    stream: BinaryIO,
    where: object,
    recognise: Callable[[Object], Any] = lambda call: call,
    max_opcodes: int = MAX_OPCODES,
) -> Any:
    """Gives the next pickle in `stream`. `recognise` may put a value of its own in the place of each call."""
    try:
        return Machine(stream, where, recognise).run(max_opcodes)
    except (IndexError, KeyError, TypeError, ValueError, AttributeError):
        raise ReloomError(
            f"{where} is damaged: its pickle is malformed near byte {stream.tell():,}.", code="damaged"
        ) from None


class Machine:
    def __init__(self, stream: BinaryIO, where: object, recognise: Callable[[Object], Any]) -> None:
        self.stream, self.where, self.recognise = stream, where, recognise
        start = stream.tell()
        self.end = stream.seek(0, os.SEEK_END)
        stream.seek(start)
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self, max_opcodes: int) -> Any:
        read, actions = self.stream.read, {_CODES[name]: action for name, action in self.actions().items()}
        stop = _CODES["STOP"]
        for _ in range(max_opcodes):
            code = read(1)
            if code in actions:
                actions[code]()
            elif code == stop:
                return self.stack.pop()
            else:
                self.refuse(f"has the unsupported pickle opcode {code!r}" if code else "is cut short")
        raise ReloomError(f"{self.where} is past the limit of {max_opcodes:,} pickle opcodes.", code="limit")

    def actions(self) -> dict[str, Callable[[], object]]:
        stack, memo, number, marked = self.stack, self.memo, self.number, self.marked
        push, pop = stack.append, stack.pop
        return {
            "PROTO": lambda: number(1),
            "FRAME": lambda: number(8),
            "MARK": lambda: self.marks.append(len(stack)),
            "POP": pop,
            "POP_MARK": marked,
            "DUP": lambda: push(stack[-1]),
            "NONE": lambda: push(None),
            "NEWTRUE": lambda: push(True),
            "NEWFALSE": lambda: push(False),
            "BININT1": lambda: push(number(1)),
            "BININT2": lambda: push(number(2)),
            "BININT": lambda: push(int.from_bytes(self.take(4), "little", signed=True)),
            "LONG1": lambda: push(int.from_bytes(self.take(number(1)), "little", signed=True)),
            "BINFLOAT": lambda: push(struct.unpack(">d", self.take(8))[0]),
            "SHORT_BINUNICODE": lambda: push(self.text(number(1))),
            "BINUNICODE": lambda: push(self.text(number(4))),
            "BINUNICODE8": lambda: push(self.text(number(8))),
            "SHORT_BINSTRING": lambda: push(self.take(number(1)).decode("latin-1")),
            "BINSTRING": lambda: push(self.blob(number(4))),
            "SHORT_BINBYTES": lambda: push(self.blob(number(1))),
            "BINBYTES": lambda: push(self.blob(number(4))),
            "BINBYTES8": lambda: push(self.blob(number(8))),
            "BYTEARRAY8": lambda: push(self.blob(number(8))),
            "EMPTY_TUPLE": lambda: push(()),
            "TUPLE1": lambda: push((pop(),)),
            "TUPLE2": lambda: push((pop(-2), pop())),
            "TUPLE3": lambda: push((pop(-3), pop(-2), pop())),
            "TUPLE": lambda: push(tuple(marked())),
            "EMPTY_LIST": lambda: push([]),
            "APPEND": lambda: self.extend([pop()]),
            "APPENDS": lambda: self.extend(marked()),
            "EMPTY_SET": lambda: push([]),
            "ADDITEMS": lambda: self.extend(marked()),
            "FROZENSET": lambda: push(marked()),
            "EMPTY_DICT": lambda: push({}),
            "SETITEM": lambda: self.set_items([pop(-2), pop()]),
            "SETITEMS": lambda: self.set_items(marked()),
            "BINPUT": lambda: memo.__setitem__(number(1), stack[-1]),
            "LONG_BINPUT": lambda: memo.__setitem__(number(4), stack[-1]),
            "MEMOIZE": lambda: memo.__setitem__(len(memo), stack[-1]),
            "BINGET": lambda: push(memo[number(1)]),
            "LONG_BINGET": lambda: push(memo[number(4)]),
            "GLOBAL": lambda: push(Global(self.line(), self.line())),
            "STACK_GLOBAL": lambda: push(Global(_name(pop(-2)), _name(pop()))),
            "REDUCE": lambda: self.call(pop(-2), _exactly(tuple, pop())),
            "NEWOBJ": lambda: push(Object(pop(-2), _exactly(tuple, pop()), is_instance=True)),
            "NEWOBJ_EX": lambda: push(Object(pop(-3), (pop(-2), pop()), is_instance=True)),
            "BUILD": lambda: self.build(pop()),
            "BINPERSID": lambda: push(Persistent(pop())),
        }

    def refuse(self, problem: str) -> NoReturn:
        raise ReloomError(f"{self.where} {problem}.", code="damaged")

    def take(self, length: int) -> bytes:
        data = self.stream.read(length)
        if len(data) != length:
            self.refuse("is cut short")
        return data

    def number(self, width: int) -> int:
        data = self.stream.read(width)  # not through `take`: half of all opcodes have a number
        if len(data) != width:
            self.refuse("is cut short")
        return data[0] if width == 1 else int.from_bytes(data, "little")

    def line(self) -> str:
        line = self.stream.readline(_MAX_LINE)
        if not line.endswith(b"\n"):
            self.refuse("is cut short or damaged")
        return line[:-1].decode()

    def text(self, length: int) -> str | Blob:
        if length > MAX_INLINE_TEXT:
            return self.blob(length, is_text=True)
        return self.take(length).decode(errors="surrogatepass")

    def blob(self, length: int, is_text: bool = False) -> Blob:
        offset = self.stream.tell()
        if length > self.end - offset:
            self.refuse("is cut short")
        self.stream.seek(offset + length)
        return Blob(offset, length, is_text)

    def marked(self) -> list[Any]:
        mark = self.marks.pop()
        items = self.stack[mark:]
        del self.stack[mark:]
        return items

    def extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        (target.elements if isinstance(target, Object) else _exactly(list, target)).extend(items)

    def set_items(self, flat: list[Any]) -> None:
        target = self.stack[-1]
        target = target.items if isinstance(target, Object) else _exactly(dict, target)
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            if not (type(key) in (str, Object) or (type(key) is int and key.bit_length() < 61)):
                key = Object(None, (key,))  # hashing a crafted key could take for ever
            elif key in target:
                self.refuse(f"has the key {key!r:.200} twice")
            target[key] = value

    def call(self, maker: Any, args: tuple[Any, ...]) -> None:
        if type(maker) is Global and maker.module == "collections" and maker.name.lower().endswith("dict"):
            self.stack.append({})
            if len(args) == 1 and type(args[0]) is list:  # as Python 2 pickled an OrderedDict
                self.set_items([item for key, value in args[0] for item in (key, value)])
                args[0].clear()  # so that one list cannot be copied again and again
        else:
            self.stack.append(self.recognise(Object(maker, args)))

    def build(self, state: Any) -> None:
        if isinstance(self.stack[-1], Object):
            self.stack[-1].state = state


def _name(value: Any) -> str:
    if type(value) is not str or len(value) > _MAX_LINE:
        raise TypeError
    return value


def _exactly(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value
