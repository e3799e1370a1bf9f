"""How far apart the values of two tensors are."""

import math
from dataclasses import dataclass

import numpy as np

from reloom.errors import ReloomError
from reloom.tensor.checks import paired_blocks
from reloom.tensor.computed import affine
from reloom.tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array
from reloom.tensor.lazy import Tensor


@dataclass(frozen=True)
class Tolerance:
    """Two values agree if |a - b| <= atol + rtol * |b|."""

    atol: float = 0.0
    rtol: float = 0.0

    def __post_init__(self) -> None:
        for flag, value in (("--atol", self.atol), ("--rtol", self.rtol)):
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ReloomError(f"{flag} must be a finite number, zero or more, not {value!r}.")


@dataclass
class Gap:
    """Between some elements of two tensors. NaN agrees with NaN, and an infinity with itself."""

    count: int = 0  # beyond the tolerance
    largest: float = 0.0  # among values that are finite on both sides, within the tolerance or not
    first: int | None = None  # in row-major order
    first_values: tuple[float, float] = (0.0, 0.0)
    not_finite: tuple[int, int] = (0, 0)  # of those counted, on each side

    def add(self, later: "Gap", skipped: int) -> None:
        """Takes in the gap of elements that come `skipped` into the tensor."""
        if self.first is None and later.first is not None:
            self.first, self.first_values = skipped + later.first, later.first_values
        self.count += later.count
        self.largest = max(self.largest, later.largest)
        self.not_finite = (self.not_finite[0] + later.not_finite[0], self.not_finite[1] + later.not_finite[1])


@dataclass
class Measurement:
    """A check that never fails on values, but keeps their gap."""

    left: Tensor
    right: Tensor
    tolerance: Tolerance
    gap: Gap

    @property
    def nbytes(self) -> int:
        return self.left.nbytes

    def run(self) -> None:
        skipped = 0
        for one, other in paired_blocks(widened(self.left), widened(self.right)):
            self.gap.add(block_gap(one, other, self.tolerance), skipped)
            skipped += len(one)


def widened(tensor: Tensor) -> Tensor:
    """Gives the same values in a dtype that numpy computes in quickly."""
    return affine(tensor, "", dtype=FLOAT32) if tensor.dtype in (BFLOAT16, FLOAT16) else tensor


def block_gap(left: Array, right: Array, tolerance: Tolerance) -> Gap:
    exact = left.dtype == right.dtype and left.dtype.kind in "iuc"  # float64 would merge some of these
    with np.errstate(all="ignore"):
        one, other = _computable(left), _computable(right)
        beyond = left != right if exact else one != other
        if not beyond.any():
            return Gap()
        errors = np.abs(one - other)
        largest, not_finite = float(errors.max()), (0, 0)
        if tolerance.atol or tolerance.rtol:
            allowed = tolerance.atol + tolerance.rtol * np.abs(other) if tolerance.rtol else tolerance.atol
            beyond &= ~(errors <= allowed) | np.isinf(errors)
        if not math.isfinite(largest):
            beyond &= ~(np.isnan(one) & np.isnan(other))
            finite = np.isfinite(one), np.isfinite(other)
            not_finite = (
                int(np.count_nonzero(beyond & ~finite[0])),
                int(np.count_nonzero(beyond & ~finite[1])),
            )
            wide = np.result_type(one, FLOAT64)  # two finite float32 values can be infinitely far apart
            largest = float(np.abs(one.astype(wide) - other).max(initial=0, where=finite[0] & finite[1]))
    if not (count := int(np.count_nonzero(beyond))):
        return Gap(largest=largest)
    first = int(beyond.argmax())
    return Gap(count, largest, first, (float(one[first].real), float(other[first].real)), not_finite)


def _computable(block: Array) -> Array:
    return block if block.dtype in (FLOAT32, FLOAT64) or block.dtype.kind == "c" else block.astype(FLOAT64)
