"""Reads a large `.metadata` a record at a time. A run on 512 ranks lists a million chunks, of some 60 opcodes each.

Python's pickler spells every chunk's records alike, so a pattern finds each, and its parts are interpreted once.
"""

import io
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from reloom.containers.inert import Object
from reloom.containers.unpickle import Machine

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a\x05.....|\x8a\x06......)"
_NEW = _GET + rb"\)\x81\x94}\x94\("  # an instance, up to the first of its fields
_SIZE = _GET + rb"(?:%b{1,3}[\x85-\x87]|\(%b{4,8}t)\x94\x85\x94R\x94" % (_INT, _INT)
_CHUNK = re.compile(_NEW + _GET + _SIZE + _GET + _SIZE + b"ub", re.DOTALL)
_PLACE = re.compile(
    rb"(%b)(%b|\x8c.[!-~]+\x94)(%b)ub(%b)(%b)(%b)(%b)ub"
    % (_NEW + _GET, _GET, _GET + _INT + _GET + _SIZE, _NEW + _GET * 3, _INT, _GET, _INT),
    re.DOTALL,
)
_NOTED_IN_CHUNK, _NOTED_IN_PLACE = 8, 7  # how often each has the opcode MEMOIZE, its key aside


class Place(NamedTuple):
    """Where one chunk or object lies, as the file states it."""

    key: Any
    starts: Any
    file: Any
    offset: Any
    length: Any
    is_transformed: bool = False


_place = partial(tuple.__new__, Place)  # It takes half the time of the constructor.


class Places(list[Place]):
    """Stands for so many entries of `storage_data`."""


def unpickle_records(data: bytes, where: object, max_opcodes: int) -> Any:
    """It works as `unpickle` does, but equal records are one object. It fails where a part of one is used again."""
    return _RecordMachine(data, where).run(max_opcodes)


class _PartMachine(Machine):
    """Interprets a part of a record, by what the whole pickle has noted so far."""

    def actions(self) -> dict[str, Callable[[], object]]:
        return super().actions() | {"MEMOIZE": lambda: None}


class _RecordMachine(Machine):
    def __init__(self, data: bytes, where: object) -> None:
        super().__init__(io.BytesIO(data), where, lambda call: call)
        self.data, self.noted = data, 0
        self.number_in = lru_cache(1 << 16)(_number)  # Every rank has the same offsets and lengths.
        self.part, self.starts_in, self.file_in = (
            cache(self._part),
            cache(self._starts_in),
            cache(self._file_in),
        )

    def actions(self) -> dict[str, Callable[[], object]]:
        plain = super().actions()

        def unless_records(name: str) -> Callable[[], object]:
            return lambda: self._records() or plain[name]()

        def overwrite() -> None:
            raise LookupError

        return (
            plain
            | {name: unless_records(name) for name in ("BINGET", "LONG_BINGET")}
            | {"MEMOIZE": lambda: self._note(self.stack[-1]), "BINPUT": overwrite, "LONG_BINPUT": overwrite}
        )

    def _note(self, value: Any) -> None:
        self.memo[self.noted] = value
        self.noted += 1

    def _part(self, opcodes: bytes) -> Any:
        machine = _PartMachine(io.BytesIO(opcodes + b"."), self.where, self.recognise)
        machine.memo = self.memo
        return machine.run(len(opcodes) + 1)

    def _starts_in(self, before_key: bytes, after_key: bytes) -> Any:
        fields = self._part(before_key + b"N" + after_key + b"ub").fields
        return fields["offset"] if list(fields) == ["fqn", "index", "offset"] else None

    def _file_in(self, before_offset: bytes, before_length: bytes) -> Any:
        fields = self._part(before_offset + b"N" + before_length + b"Nub").fields
        return fields["relative_path"] if list(fields) == ["relative_path", "offset", "length"] else None

    def _records(self) -> bool:
        start = self.stream.tell() - 1
        end = self._places(self._chunks(start))
        self.stream.seek(max(end, start + 1))
        return end > start

    def _chunks(self, at: int) -> int:
        while found := _CHUNK.match(self.data, at):
            self.stack.append(self.part(found[0]))
            self.noted += _NOTED_IN_CHUNK
            at = found.end()
        return at

    def _places(self, at: int) -> int:
        places, part, number = Places(), self.part, self.number_in
        while found := _PLACE.match(self.data, at):
            index, key, rest, storage, offset, last, length = found.groups()
            is_spelt = key[0] == 0x8C
            if is_spelt and key[1] != len(key) - 3:
                break
            starts, file = self.starts_in(index, rest), self.file_in(storage, last)
            if starts is None or file is None:
                break
            places.append(_place((name := part(key), starts, file, number(offset), number(length), False)))
            if is_spelt:
                self.memo[self.noted + 2] = name
            self.noted += _NOTED_IN_PLACE + is_spelt
            at = found.end()
        if places:
            self.stack += [Object(None), places]
        return at


def _number(opcode: bytes) -> int:
    if opcode[0] == 0x8A:
        return int.from_bytes(opcode[2:], "little", signed=True)
    return int.from_bytes(opcode[1:], "little", signed=len(opcode) == 5)
