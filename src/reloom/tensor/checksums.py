"""The checksums that containers store, computed in pieces and joined."""

from typing import Literal, TypeAlias

from zlib_ng import zlib_ng

ChecksumKind: TypeAlias = Literal["crc32", "crc32c"]

_POLYNOMIALS = {"crc32": 0xEDB88320, "crc32c": 0x82F63B78}  # reflected: bit 31 is x^0


def checksum(kind: ChecksumKind, data: bytes | memoryview, so_far: int = 0) -> int:
    if kind == "crc32":
        return zlib_ng.crc32(data, so_far)
    import crc32c

    return crc32c.crc32c(data, so_far)


def join_checksums(kind: ChecksumKind, first: int, second: int, second_length: int) -> int:
    """Gives the checksum of two runs of bytes laid end to end, from the checksum of each."""
    if kind == "crc32":
        return zlib_ng.crc32_combine(first, second, second_length)
    power = 1 << 23  # x^8, which moves a remainder past one byte
    while second_length and first:
        if second_length & 1:
            first = _multiply(first, power, _POLYNOMIALS[kind])
        power = _multiply(power, power, _POLYNOMIALS[kind])
        second_length >>= 1
    return first ^ second


def _multiply(left: int, right: int, polynomial: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (polynomial if right & 1 else 0)
    return product
