"""The sorted table (LevelDB's format) that is a TensorFlow checkpoint's `.index` file."""

import struct
from collections.abc import Iterable, Iterator, Mapping

from reloom.errors import ReloomError
from reloom.storage.location import Location
from reloom.tensor.checksums import checksum

MAX_TABLE_BYTES = 16_000_000  # that of BERT-large, with Adam's slots, is 50 kB
MAX_KEY_BYTES = 512
MAX_VALUE_BYTES = 500_000  # enough for a variable in 20,000 pieces
MAX_ENTRIES = 100_000

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5  # after each block: its compression and its checksum
_MASK = 0xA282EAD8


def masked(crc: int) -> int:
    """Gives a CRC-32C as TensorFlow stores it."""
    return ((crc >> 15 | crc << 17) + _MASK) & 0xFFFFFFFF


def unmasked(stored: int) -> int:
    rotated = (stored - _MASK) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def is_table(file: Location) -> bool:
    size = file.size()
    return size >= _FOOTER_BYTES and file.read(size - len(_MAGIC), len(_MAGIC)) == _MAGIC


def read_table(file: Location) -> dict[bytes, bytes]:
    if not is_table(file):
        raise ReloomError(
            f"{file} is cut short, or is not the index of a TensorFlow checkpoint.", code="damaged"
        )
    content = file.read_all(MAX_TABLE_BYTES)
    footer = _Cursor(content[-_FOOTER_BYTES:], file)
    footer.handle()  # of the meta block, which is empty
    table: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _entries(_block(content, *footer.handle(), file), file):
        offset, size = _Cursor(handle, file).handle()
        if offset < end:
            raise ReloomError(f"{file} is damaged: its blocks overlap.", code="damaged")
        end = offset + size + _TRAILER_BYTES
        for key, value in _entries(_block(content, offset, size, file), file):
            if key in table:
                raise ReloomError(f"{file} has the key {key!r} twice.")
            if len(table) == MAX_ENTRIES:
                raise ReloomError(f"{file} is past the limit of {MAX_ENTRIES:,} entries.", code="limit")
            table[key] = value
    return table


def _block(content: bytes, offset: int, size: int, file: Location) -> bytes:
    end = offset + size
    if size < 4 or end + _TRAILER_BYTES > len(content) - _FOOTER_BYTES:
        raise ReloomError(f"{file} is damaged: a block lies outside the file.", code="damaged")
    compression, crc = struct.unpack_from("<BI", content, end)
    if masked(checksum("crc32c", content[offset : end + 1])) != crc:
        raise ReloomError(
            f"{file} is damaged: the checksum of the block at byte {offset:,} is wrong.", code="damaged"
        )
    if compression:
        raise ReloomError(
            f"{file} is compressed, as only early versions of TensorFlow wrote it. Save it with a later one."
        )
    return content[offset:end]


def _entries(block: bytes, file: Location) -> Iterator[tuple[bytes, bytes]]:
    length = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)  # restart points end a block
    if length < 0:
        raise ReloomError(f"{file} is damaged: a block has more restart points than room.", code="damaged")
    cursor, key = _Cursor(block[:length], file), b""
    while cursor.position < length:
        shared, added, value_length = cursor.number(), cursor.number(), cursor.number()
        if shared > len(key) or shared + added > MAX_KEY_BYTES:
            raise ReloomError(
                f"{file} is damaged, or has a name past the limit of {MAX_KEY_BYTES:,} bytes.", code="limit"
            )
        if value_length > MAX_VALUE_BYTES:
            raise ReloomError(
                f"{file} is damaged, or has an entry past the limit of {MAX_VALUE_BYTES:,} bytes.",
                code="limit",
            )
        key = key[:shared] + cursor.take(added)
        yield key, cursor.take(value_length)


class _Cursor:
    def __init__(self, data: bytes, file: Location) -> None:
        self.data, self.file, self.position = data, file, 0

    def take(self, length: int) -> bytes:
        start, self.position = self.position, self.position + length
        if self.position > len(self.data):
            raise ReloomError(
                f"{self.file} is damaged: an entry runs past the end of its block.", code="damaged"
            )
        return self.data[start : self.position]

    def number(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            (byte,) = self.take(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ReloomError(f"{self.file} is damaged: a number has no end.", code="damaged")

    def handle(self) -> tuple[int, int]:
        return self.number(), self.number()


def table_bytes(table: Mapping[bytes, bytes]) -> bytes:
    """Gives a table of one data block. Its size depends only on the lengths of the keys and values."""
    out = bytearray()

    def add_block(entries: Iterable[tuple[bytes, bytes]]) -> bytes:
        start, restarts = len(out), []
        for key, value in entries:
            restarts.append(len(out) - start)  # no key shares bytes with the last, so each is one
            out.extend(_numbers(0, len(key), len(value)) + key + value)
        restarts = restarts or [0]
        out.extend(struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts)))
        handle = _numbers(start, len(out) - start)
        out.append(0)  # not compressed
        out.extend(struct.pack("<I", masked(checksum("crc32c", bytes(out[start:])))))
        return handle

    data = add_block(sorted(table.items()))
    handles = add_block([]) + add_block([(max(table), data)])
    return bytes(out) + handles.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def _numbers(*values: int) -> bytes:
    out = bytearray()
    for value in values:
        while value >= 0x80:
            out.append(value & 0x7F | 0x80)
            value >>= 7
        out.append(value)
    return bytes(out)
