"""Facts about stored bytes that only reading them can confirm."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from reloom.errors import ReloomError
from reloom.storage.location import ByteSource
from reloom.tensor.checksums import ChecksumKind, checksum, join_checksums
from reloom.tensor.dtypes import Array, bits, raw
from reloom.tensor.lazy import BLOCK_BYTES, Tensor
from reloom.tensor.stored import Stored
from reloom.tensor.tally import noted_runs


class Check(Protocol):
    @property
    def nbytes(self) -> int:
        """Tells about how much running it reads."""

    def run(self) -> None:
        """Raises ReloomError if the fact does not hold."""


class Region(NamedTuple):
    file: ByteSource
    kind: ChecksumKind
    start: int
    stop: int


class Summed(Check, Protocol):
    """A check of a checksum. It is spared the bytes that a `Tally` has seen."""

    @property
    def region(self) -> Region: ...


@dataclass(frozen=True, slots=True)
class Checksum:
    where: str
    data: Tensor
    kind: ChecksumKind
    expected: int

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @property
    def region(self) -> Region | None:
        data = self.data
        return (
            Region(data.source, self.kind, data.offset, data.offset + data.nbytes)
            if isinstance(data, Stored)
            else None
        )

    def run(self) -> None:
        found = done = 0
        data, *rest = self.data.runs() if isinstance(self.data, Stored) else [self.data]
        if isinstance(data, Stored) and data.strides == (1,) and not rest:
            itemsize = data.dtype.itemsize
            for start, stop, known in noted_runs(data.source, data.offset, data.offset + data.nbytes):
                if not (start - data.offset) % itemsize and not (stop - start) % itemsize:
                    found = self._summed(done, (start - data.offset) // itemsize, found)
                    found = join_checksums(self.kind, found, known, stop - start)
                    done = (stop - data.offset) // itemsize
        found = self._summed(done, self.data.size, found)
        if found != self.expected:
            raise ReloomError(
                f"{self.where} is damaged: its checksum is {found:08x}, but {self.expected:08x} was stored.",
                code="damaged",
            )

    def _summed(self, start: int, stop: int, so_far: int) -> int:
        for block in self.data.blocks(start, stop):
            so_far = checksum(self.kind, raw(block), so_far)
        return so_far


@dataclass(frozen=True, slots=True)
class Duplicate:
    """`copy` was passed over because it should repeat `original`."""

    copy: Tensor
    original: Tensor
    complaint: str

    @property
    def nbytes(self) -> int:
        return self.copy.nbytes

    def run(self) -> None:
        if not same_bits(self.copy, self.original):
            raise ReloomError(self.complaint, code="damaged")


def same_bits(left: Tensor, right: Tensor) -> bool:
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    if left == right:
        return True
    pairs = paired_blocks(*in_stored_order(left, right))
    return all(same_block(one, other) for one, other in pairs)


def same_block(one: Array, other: Array) -> bool:
    return np.array_equal(_words(one), _words(other))


def in_stored_order(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Transposes both if both are stored so. If only one is, they are turned to have short rows: a block of
    many rows takes longer runs from the side that is stored the other way."""
    turned = sum(tensor.is_transposed for tensor in (left, right))
    if len(left.shape) == 2 and (turned == 2 or (turned == 1 and left.shape[0] < left.shape[1])):
        return left.transpose(), right.transpose()
    return left, right


def paired_blocks(left: Tensor, right: Tensor) -> Iterator[tuple[Array, Array]]:
    """Gives the same elements of each, in row-major order and in flat pieces that are valid until the next."""
    most = BLOCK_BYTES // max(left.dtype.itemsize, right.dtype.itemsize)
    others, other = right.blocks(), np.empty(0)
    for one in left.blocks():
        while len(one):
            if not len(other):
                other = next(others)
            count = min(len(one), len(other), most)
            yield one[:count], other[:count]
            one, other = one[count:], other[count:]


def _words(block: Array) -> Array:
    return bits(block) if block.nbytes % 8 else block.view(np.uint64)
