"""An output file described as a sequence of parts, all of whose sizes are known before any is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from reloom.tensor.checksums import ChecksumKind
from reloom.tensor.lazy import Tensor


# This and `Trailer` never change. Frozen, they would take three times as long to make, by the hundred thousand.
@dataclass(slots=True, eq=False)
class Payload:
    """A tensor's values in row-major order."""

    tensor: Tensor
    checksum: ChecksumKind | None = None

    def __len__(self) -> int:
        return self.tensor.nbytes


@dataclass(slots=True)
class Trailer:
    """Bytes that hold the checksums of payloads that come earlier, in this file or a previous one."""

    size: int
    payloads: Sequence[Payload]
    render: Callable[[Sequence[int]], bytes]  # must be picklable

    def __len__(self) -> int:
        return self.size


Part: TypeAlias = bytes | Payload | Trailer


@dataclass(frozen=True)
class OutputFile:
    name: str  # relative to the output folder
    parts: Sequence[Part]
    makes_loadable: bool = False  # the framework looks for this file first, so it is written last

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.parts))
