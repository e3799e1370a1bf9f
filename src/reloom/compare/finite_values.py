"""What one checkpoint's values say about it: NaN, infinity, zeros, replicas and checksums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from reloom.compare.sweep import failures, windows
from reloom.errors import ReloomError
from reloom.tensor import compiled
from reloom.tensor.checks import Check, Duplicate, in_stored_order, paired_blocks, same_block
from reloom.tensor.dtypes import FLOATS, Array, bits
from reloom.tensor.lazy import Tensor
from reloom.workers.threads import Progress, Threads

NOT_FINITE = "not_finite"


def is_finite(block: Array) -> bool:
    if block.dtype not in FLOATS:
        return block.dtype.kind in "iub" or bool(np.isfinite(block).all())
    # Two maxima of the bits are many times faster than `isfinite` on 16 bits.
    width = block.dtype.itemsize
    infinity = int(bits(np.array([np.inf], block.dtype))[0])
    positive, negative = block.view(f"i{width}").max(), block.view(f"u{width}").max()
    return int(positive) < infinity and int(negative) < infinity | 1 << 8 * width - 1


@dataclass(frozen=True, slots=True)
class FiniteDuplicate(Duplicate):
    """Equal copies that hold NaN or infinity raise too, with the code NOT_FINITE."""

    def run(self) -> None:
        finite = True
        for one, other in paired_blocks(*in_stored_order(self.copy, self.original)):
            if compiled.are_same_and_finite(one, other):
                continue
            if not same_block(one, other):
                raise ReloomError(self.complaint, code="damaged")
            finite = finite and is_finite(one)
        if not finite:
            raise ReloomError(code=NOT_FINITE)


@dataclass
class _Census:
    """A check that never fails on values, but counts them."""

    name: str
    tensor: Tensor
    nan: int = 0
    infinite: int = 0
    is_zero: bool = True

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    def run(self) -> None:
        for block in self.tensor.blocks():
            self.is_zero = self.is_zero and not block.any()
            if not is_finite(block):
                with np.errstate(invalid="ignore"):
                    self.nan += int(np.count_nonzero(np.isnan(block)))
                    self.infinite += int(np.count_nonzero(np.isinf(block)))


def examine(
    tensors: Mapping[str, Tensor], stored: Sequence[Check], threads: Threads, progress: Progress | None
) -> dict[str, Any]:
    parts = [
        _Census(name, part)
        for name, tensor in tensors.items()
        if tensor.size
        for part, _ in windows(*in_stored_order(tensor, tensor))
    ]
    found = failures([*parts, *stored], "Reading", threads, progress or (lambda *_: None))
    damage = sorted({str(complaint) for _, complaint in found})
    not_finite: dict[str, dict[str, int]] = {}
    for part in (part for part in parts if part.nan or part.infinite):
        counts = not_finite.setdefault(part.name, {"nan": 0, "infinite": 0})
        counts["nan"] += part.nan
        counts["infinite"] += part.infinite
    nonzero = {part.name for part in parts if not part.is_zero}
    return {
        "sound": not damage and not not_finite,
        "not_finite": not_finite,
        "all_zero": [name for name, tensor in tensors.items() if tensor.size and name not in nonzero],
        "checks": len(stored),
        "damage": damage,
    }
