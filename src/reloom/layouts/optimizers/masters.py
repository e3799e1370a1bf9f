"""Holds master weights to the weights that the run computed with, and rebuilds those that are stored as remainders.

With `--use-precision-aware-optimizer` and bfloat16, Transformer Engine keeps only the low 16 bits of each master
weight, as a signed integer. The high bits are the working weight's, less one where that was rounded up.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import islice

import ml_dtypes
import numpy as np

from reloom.errors import ReloomError
from reloom.model.ledger import Ledger
from reloom.tensor.boxes import Shape, cover, slices
from reloom.tensor.checks import paired_blocks
from reloom.tensor.dtypes import BFLOAT16, FLOAT32, FLOATS, Array, bits
from reloom.tensor.lazy import Tensor

_SAMPLE = 64  # values, at the start, the middle and the end of a weight
_PROBED = 8  # weights
_BAND = 1 << 19


def confirmed_masters(
    stored: Mapping[str, Tensor],
    weights: Mapping[str, Tensor],
    where: object,
    ledger: Ledger,
    is_quantised: bool = False,
) -> dict[str, Tensor]:
    """The values tell remainders from masters, since a run need not record which it kept."""
    pairs = {
        role: Rounds(master, weights[role], is_quantised, f"{where}: {role}")
        for role, master in stored.items()
    }
    narrow = {role: pair for role, pair in pairs.items() if pair.working.dtype == BFLOAT16}
    has_remainders = any(pair.looks_like_remainders() for pair in islice(narrow.values(), _PROBED))
    if has_remainders and is_quantised:
        raise ReloomError(
            f"{where} has the 16-bit remainders of --use-precision-aware-optimizer beside quantised weights, "
            "from which the master weights cannot be rebuilt."
        )
    masters = dict(stored)
    for role, pair in pairs.items():
        if has_remainders and role in narrow:
            masters[role] = rebuilt(pair.working, pair.master, pair.name)
        elif pair.master.dtype not in FLOATS:
            raise ReloomError(
                f"{pair.name} has master weights of {pair.master.dtype.name}, which are no remainders."
            )
        else:
            ledger.checks.append(pair)
    return masters


def rebuilt(working: Tensor, remainders: Tensor, name: str) -> Tensor:
    return _Rebuilt(working.shape, FLOAT32, working, remainders, name)


def _sampled(tensor: Tensor) -> Array:
    if not (count := min(_SAMPLE, tensor.size)):
        return np.zeros(0)
    starts = (0, (tensor.size - count) // 2, tensor.size - count)
    return np.concatenate(
        [block.astype(np.float64) for at in starts for block in tensor.blocks(at, at + count)]
    )


def _are_remainders(values: Array) -> bool:
    return bool(((values == np.rint(values)) & (values >= -(1 << 15)) & (values < 1 << 15)).all())


@dataclass(frozen=True)
class Rounds:
    """Checks that the working weights are the masters, rounded in either direction."""

    master: Tensor
    working: Tensor
    is_quantised: bool  # The working weights went through FP8 or FP4, whose coarsest step is half of a value.
    name: str
    is_thorough: bool = False

    @property
    def nbytes(self) -> int:
        return self.master.nbytes if self.is_thorough else 3 * 8 * _SAMPLE

    def holds(self) -> bool:
        if not self.is_thorough:
            return self._are_near(_sampled(self.master), _sampled(self.working), None)
        blocks = self.master.blocks() if self.is_quantised else ()
        largest = max((float(np.abs(block).max()) for block in blocks), default=None)
        pairs = paired_blocks(self.master, self.working)
        return all(self._are_near(a.astype(FLOAT32), b.astype(FLOAT32), largest) for a, b in pairs)

    def _are_near(self, master: Array, working: Array, largest: float | None) -> bool:
        dtypes = {self.master.dtype, self.working.dtype}.intersection(FLOATS)
        limits = [ml_dtypes.finfo(dtype) for dtype in dtypes]  # type: ignore[no-untyped-call]
        step, least = max(float(each.eps) for each in limits), max(float(each.tiny) for each in limits)
        if self.is_quantised:  # A small value shares its scale with the largest.
            step, least = 0.5, (largest or float(np.abs(master).max())) / 4
        else:  # Transformer Engine's float16 masters are scaled, and lose what is tiny beside their largest.
            least = max(least, float(np.abs(master[np.isfinite(master)]).max(initial=0)) * 2**-30)
        with np.errstate(all="ignore"):
            return bool(np.isclose(working, master, rtol=step, atol=least, equal_nan=True).all())

    def looks_like_remainders(self) -> bool:
        return self.master.dtype == np.int16 or (_are_remainders(_sampled(self.master)) and not self.holds())

    def run(self) -> None:
        if not self.holds():
            raise ReloomError(
                f"{self.name} has master weights that do not round to the weights that the run computed with. The "
                "files are not of one save, or the optimizer stored them in a form that reloom does not read. "
                "The working weights convert without --optimizer or, from ZeRO, without the optimizer's files.",
                code="damaged",
            )


@dataclass(frozen=True, slots=True)
class _Rebuilt(Tensor):
    working: Tensor
    remainders: Tensor
    name: str

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        working, remainders = self.working.window(starts, sizes), self.remainders.window(starts, sizes)
        return replace(self, shape=sizes, working=working, remainders=remainders)

    def reshape(self, shape: Shape) -> Tensor:
        working, remainders = self.working.reshape(shape), self.remainders.reshape(shape)
        return replace(self, shape=shape, working=working, remainders=remainders)

    def fill(self, out: Array) -> None:
        for starts, sizes in cover(self.shape, 0, self.size, _BAND):
            low = self.remainders.window(starts, sizes).read().astype(FLOAT32)
            if not _are_remainders(low):
                raise ReloomError(
                    f"{self.name} has master weights where others have remainders.", code="damaged"
                )
            # Adding a negative remainder borrows the one from the high half.
            high = bits(self.working.window(starts, sizes).read()).astype(np.uint32) << 16
            out[slices(starts, sizes)] = (high + low.astype(np.int32).view(np.uint32)).view(FLOAT32)
