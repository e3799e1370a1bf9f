"""The places of a checkpoint that can be altered, and values to put there.

A checksum or a length would stop nearly every change at the door, so what lies behind one is a surface of its
own, which is written back with that checksum or length made right.
"""

import io
import json
import pickle
import pickletools
import re
import struct
import warnings
import zipfile
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from reloom.containers.tf_table import _Cursor, _numbers, masked
from reloom.tensor.checksums import checksum

NUMBERS = [0, 1, 2, 3, -1, 255, 4096, 10**6, 1 << 31, 1 << 40, 1 << 63, 10**400, 0.5, 1e-320, 1e308]
PLAIN = [*NUMBERS, float("nan"), float("inf"), None, True, False, "", "x", "\0\n\ud800", "9" * 5000]
PLAIN += [[], {}, [0], [1 << 40, 0], [[]], [None, {}], ["x"], {"x": []}, {"0": 0}]


def opcodes(value):
    """What pushes `value` in the middle of another pickle, whose memo it leaves alone."""
    pickler = pickle.Pickler(stream := io.BytesIO(), 3)
    pickler.fast = True
    pickler.dump(value)
    return stream.getvalue()[2:-1]


DOUBLING = pickle.NONE + (pickle.DUP + pickle.TUPLE2) * 200  # 2^200 leaves
GRAPHS = {
    "doubling": DOUBLING,
    "doubling in a list": pickle.EMPTY_LIST + DOUBLING + pickle.APPEND,
    "doubling as a key": pickle.EMPTY_DICT + DOUBLING + pickle.NONE + pickle.SETITEM,
    "doubling as a reference": DOUBLING + pickle.BINPERSID,
    "deep": pickle.NONE + pickle.TUPLE1 * 5000,
    "list in itself": pickle.EMPTY_LIST + pickle.DUP + pickle.APPEND,
    "unknown call": b"cno\nsuch\n" + pickle.EMPTY_TUPLE + pickle.REDUCE,
}
_BARE_VALUES = re.compile(r"out|.*\.data-.*|[0-9.]+")  # They may begin as a pickle does.
_VALUES = {
    "pickle": [*map(opcodes, [*PLAIN, (), (0, 0), b"x"]), *GRAPHS.values()],
    "text": [json.dumps(value).encode() for value in PLAIN]
    + [b"[" * 500 + b"]" * 500, b"&a [*a]", b"!!int x"],
    "binary": [_numbers(n % (1 << 64)) for n in NUMBERS[:11]] + [b"\xff" * 4, b"\xff" * 8, bytes(4), b""],
}
_PUSHES = re.compile(r"BININT.?|LONG1|BINFLOAT|NONE|NEW(TRUE|FALSE)|.*UNICODE|.*GET|GLOBAL")
_FINISHES = re.compile(r"TUPLE.?|APPENDS?|SETITEMS?|EMPTY_.*|REDUCE|BUILD")
_SCALAR = re.compile(rb'"(?:[^"\\]|\\.)*"|\[[^][{}]*\]|[\w.+-]+')


@dataclass
class Surface:
    file: Path
    kind: str
    content: bytes
    wrap: Callable[[bytes], bytes] = bytes

    @cached_property
    def places(self):
        """Where each value starts and ends, and what must come before another that takes its place."""
        if self.kind == "text":
            return [(*found.span(), b"") for found in _SCALAR.finditer(self.content)]
        if self.kind == "binary":
            return [(start, start + 1, b"") for start in range(len(self.content))]
        stream, places = io.BytesIO(self.content), []
        while stream.read(1) == pickle.PROTO:  # torch's older format is several pickles
            stream.seek(-1, 1)
            for opcode, _, start in pickletools.genops(stream):
                if _PUSHES.fullmatch(opcode.name):
                    places.append((start, stream.tell(), b""))
                elif _FINISHES.fullmatch(opcode.name):
                    places.append((stream.tell(), stream.tell(), pickle.POP))
        return places

    def with_values(self, choices):
        """With, for each pair of any two numbers, one value replaced by a hostile one or by a neighbour."""
        content, places, values = self.content, self.places, _VALUES[self.kind]
        chosen = {place % len(places): value % (len(values) + 8) for place, value in choices if places}
        for place, value in sorted(chosen.items(), reverse=True):
            start, stop, before = places[place]
            first, last, _ = places[place - 1 - (value - len(values)) % len(places)]
            other = values[value] if value < len(values) else self.content[first:last]
            content = content[:start] + before + other + content[stop:]
        return content

    @contextmanager
    def holding(self, content):
        whole = self.file.read_bytes()
        self._write(self.wrap(content))
        try:
            yield
        finally:
            self._write(whole)

    def _write(self, content):
        with open(self.file, "r+b") as file:  # emptying it first would make ext4 flush it
            file.write(content)
            file.truncate()


def surfaces_of(file):
    """The file as it is and, last, what its checksum or length guards."""
    whole = file.read_bytes()
    if file.suffix == ".safetensors":
        end = 8 + int.from_bytes(whole[:8], "little")
        inner = "text", whole[8:end], lambda header: struct.pack("<Q", len(header)) + header + whole[end:]
    elif file.suffix == ".index":
        footer = _Cursor(whole[-48:], file)
        inner = "binary", whole[: footer.number() - 5], sealed_table
    elif whole.startswith(b"PK") and file.suffix != ".distcp":
        members = members_of(whole)
        name = next(name for name in members if name.endswith("data.pkl"))
        inner = "pickle", members[name], lambda pickled: zipped(members | {name: pickled})
    elif file.suffix in (".json", ".yaml", ".txt") or (whole.isascii() and file.name != "out"):
        return [Surface(file, "text", whole)]
    else:
        is_pickle = whole.startswith(pickle.PROTO) and not _BARE_VALUES.fullmatch(file.name)
        return [Surface(file, "pickle" if is_pickle else "binary", whole)]
    return [Surface(file, "binary", whole), Surface(file, *inner)]


def members_of(archive):
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def zipped(members, compression=zipfile.ZIP_STORED):
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return stream.getvalue()


def sealed_table(block):
    """A TensorFlow index of this one data block."""

    def sealed(content):
        return content + b"\0" + struct.pack("<I", masked(checksum("crc32c", content + b"\0")))

    handle = _numbers(0, len(block))
    index = _numbers(0, 1, len(handle)) + b"\xff" + handle + struct.pack("<2I", 0, 1)
    footer = (_numbers(0, 0) + _numbers(len(block) + 5, len(index))).ljust(40, b"\0")
    return sealed(block) + sealed(index) + footer + bytes.fromhex("57fb808b247547db")
