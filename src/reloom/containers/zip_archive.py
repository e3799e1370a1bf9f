"""Uncompressed zip archives: where each member's bytes lie, and how to stream one out."""

import io
import struct
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from reloom.errors import ReloomError
from reloom.storage.location import Location
from reloom.tensor.checks import Checksum
from reloom.tensor.checksums import checksum
from reloom.tensor.dtypes import BYTE
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import Part, Payload, Trailer
from reloom.tensor.stored import stored

MAX_DIRECTORY_BYTES = 100_000_000  # a member takes about 70

_LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
_ALIGNMENT = 64  # torch maps tensors straight from the file
_OVERFLOW = 0xFFFFFFFF  # in a 32-bit field: look in the zip64 record
_VERSION = 45  # the first with zip64
_FLAGS = 0x0808  # UTF-8 names; the checksum follows the data
_DATE = 0x21  # 1980-01-01, so that output is reproducible


@dataclass(frozen=True, slots=True)
class Member:
    file: Location
    name: str
    offset: int
    size: int
    crc: int

    def check(self) -> Checksum:
        data = stored(self.file, self.offset, (self.size,), BYTE)
        return Checksum(f"{self.file}: {self.name}", data, "crc32", self.crc)


class _Bounded(io.BufferedReader):
    """zipfile reads in one piece as much directory as the archive claims to have."""

    def __init__(self, file: Location, start: int, length: int) -> None:
        super().__init__(file.open(start, length).detach())  # type: ignore[attr-defined]
        self._file = file

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > MAX_DIRECTORY_BYTES:
            raise ReloomError(
                f"{self._file} claims a zip directory of {size:,} bytes; the limit is {MAX_DIRECTORY_BYTES:,}.",
                code="limit",
            )
        return super().read(size)


def read_members(file: Location, start: int, length: int) -> dict[str, Member]:
    """Gives the members of the archive that fills `length` bytes from `start`."""
    try:
        entries = zipfile.ZipFile(_Bounded(file, start, length)).infolist()
    except (
        zipfile.BadZipFile,
        OSError,
        ValueError,
        NotImplementedError,
        struct.error,
        OverflowError,
    ) as error:
        raise ReloomError(
            f"{file} is cut short or damaged: its zip directory is unreadable ({error}).", code="damaged"
        ) from None
    headers = [memoryview(bytearray(_LOCAL_HEADER.size)) for _ in entries]
    file.read_ranges(  # all in one call, which object storage answers with concurrent requests
        (start + entry.header_offset, header)
        for entry, header in zip(entries, headers, strict=True)
        if 0 <= entry.header_offset <= length - _LOCAL_HEADER.size
    )
    members: dict[str, Member] = {}
    for entry, header in zip(entries, headers, strict=True):
        name = entry.filename
        if name in members:
            raise ReloomError(f"{file} has the member {name} twice.")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ReloomError(f"{file}: {name} is compressed, which torch.save never does. Save it again.")
        if not 0 <= entry.header_offset <= length - _LOCAL_HEADER.size:
            raise ReloomError(f"{file} is damaged: {name} starts outside the archive.", code="damaged")
        magic, *_, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        offset = entry.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        if magic != b"PK\x03\x04" or offset + entry.file_size > length:
            raise ReloomError(
                f"{file} is damaged: {name} is not where the zip directory says.", code="damaged"
            )
        members[name] = Member(file, name, start + offset, entry.file_size, entry.CRC)
    for first, second in pairwise(sorted(members.values(), key=lambda member: member.offset)):
        if second.offset < first.offset + first.size:
            raise ReloomError(f"{file} is damaged: {second.name} overlaps {first.name}.", code="damaged")
    return members


_WIDE_EXTRA_BYTES = 28  # of an entry in the directory


@dataclass(slots=True)
class _Entry:
    name: bytes
    offset: int
    size: int
    crc: int | None  # None until the tensor has been written

    @property
    def is_wide(self) -> bool:
        return self.size >= _OVERFLOW or self.offset >= _OVERFLOW


def zip_parts(members: Mapping[str, bytes | Tensor]) -> list[Part]:
    parts: list[Part] = []
    entries, payloads, offset = [], [], 0
    for name, content in members.items():
        if isinstance(content, bytes):
            entry = _Entry(name.encode(), offset, len(content), checksum("crc32", content))
            parts.append(whole := _local_header(entry) + content + _descriptor(entry, [entry.crc or 0]))
            offset += len(whole)
        else:
            entry = _Entry(name.encode(), offset, content.nbytes, None)
            payloads.append(payload := Payload(content, "crc32"))
            trailer = Trailer(24 if entry.is_wide else 16, [payload], partial(_descriptor, entry))
            parts += (header := _local_header(entry), payload, trailer)
            offset += len(header) + entry.size + trailer.size
        entries.append(entry)
    listing = sum(
        _CENTRAL_HEADER.size + len(entry.name) + _WIDE_EXTRA_BYTES * entry.is_wide for entry in entries
    )
    return [
        *parts,
        Trailer(listing + len(_directory([], 0, [])), payloads, partial(_directory, entries, offset)),
    ]


def _local_header(entry: _Entry) -> bytes:
    extra = struct.pack("<2H2Q", 1, 16, 0, 0) if entry.is_wide else b""
    padding = -(entry.offset + _LOCAL_HEADER.size + len(entry.name) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    size = _OVERFLOW if entry.is_wide else 0
    fixed = (b"PK\x03\x04", _VERSION, _FLAGS, 0, 0, _DATE, 0, size, size, len(entry.name), len(extra))
    return _LOCAL_HEADER.pack(*fixed) + entry.name + extra


def _descriptor(entry: _Entry, crcs: Sequence[int]) -> bytes:
    return struct.pack("<4sI2Q" if entry.is_wide else "<4s3I", b"PK\x07\x08", crcs[0], entry.size, entry.size)


def _directory(entries: Sequence[_Entry], start: int, crcs: Sequence[int]) -> bytes:
    computed, records = iter(crcs), bytearray()
    for entry in entries:
        crc = next(computed) if entry.crc is None else entry.crc
        size, offset, extra = entry.size, entry.offset, b""
        if entry.is_wide:
            size, offset, extra = _OVERFLOW, _OVERFLOW, struct.pack("<2H3Q", 1, 24, size, size, offset)
        fixed = (b"PK\x01\x02", _VERSION, _VERSION, _FLAGS, 0, 0, _DATE, crc, size, size)
        records += _CENTRAL_HEADER.pack(*fixed, len(entry.name), len(extra), 0, 0, 0, 0, offset)
        records += entry.name + extra
    count, size = len(entries), len(records)
    records += struct.pack(
        "<4sQ2H2I4Q", b"PK\x06\x06", 44, _VERSION, _VERSION, 0, 0, count, count, size, start
    )
    records += struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1)
    count = min(count, 0xFFFF)
    records += struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, count, count, size, min(start, _OVERFLOW), 0)
    return bytes(records)
