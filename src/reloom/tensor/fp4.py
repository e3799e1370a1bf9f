"""MXFP4: two 4-bit floats in a byte, and one power of two for every 32 values of a row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from reloom.errors import ReloomError
from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import BFLOAT16, Array, bits
from reloom.tensor.lazy import Tensor

GROUP = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the codes 0 to 7; the fourth bit is the sign

_STEP = 1 << 16  # bytes of codes; the temporaries of one step fit in a core's cache
LARGEST_SAFE_SCALE = 252  # 6 x 2^125 is within the range of bfloat16


@dataclass(frozen=True, slots=True)
class Mxfp4(Tensor):
    """A window on a matrix, as bfloat16, which holds every such value exactly."""

    codes: Tensor  # bytes [rows, groups x 16]; the low half of a byte comes first
    scales: Tensor  # bytes [rows, groups]: the exponent plus 127
    name: str
    skip: int = 0  # columns of the first group that come before this window

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        group, skip = divmod(self.skip + starts[1], GROUP)
        groups, half = -(-(skip + sizes[1]) // GROUP), GROUP // 2
        codes = self.codes.window((starts[0], group * half), (sizes[0], groups * half))
        scales = self.scales.window((starts[0], group), (sizes[0], groups))
        return Mxfp4(sizes, self.dtype, codes, scales, self.name, skip)

    def with_rows(self, choose: Callable[[Tensor], Tensor]) -> Tensor:
        codes = choose(self.codes)
        return replace(self, shape=(codes.shape[0], self.shape[1]), codes=codes, scales=choose(self.scales))

    def fill(self, out: Array) -> None:
        (rows, columns), step = self.shape, max(1, _STEP // self.codes.shape[1])
        for top in range(0, rows, 16 * step):
            codes, scales = (
                bits(t.narrow(0, top, min(rows, top + 16 * step)).read()) for t in (self.codes, self.scales)
            )
            for row in range(0, len(codes), step):
                values = self._values(codes[row : row + step], scales[row : row + step])
                bits(out)[top + row : top + row + len(values)] = values[:, self.skip : self.skip + columns]

    def _values(self, codes: Array, scales: Array) -> Array:
        indices = codes.reshape(*scales.shape, -1) + (scales.astype(np.intp) << 8)[..., None]
        values: Array = _pairs().take(indices, mode="wrap").view(np.uint16).reshape(len(codes), -1)
        if scales.max() > LARGEST_SAFE_SCALE and not np.isfinite(values.view(BFLOAT16)).all():
            raise ReloomError(f"{self.name} has an MXFP4 scale that makes its values infinite or NaN.")
        return values


@cache
def _pairs() -> Array:
    """For each scale and byte, the bits of its two values."""
    nibbles = np.array([*MAGNITUDES, *(-magnitude for magnitude in MAGNITUDES)])
    pairs = np.stack([np.tile(nibbles, 16), np.repeat(nibbles, 16)], axis=1)
    scales = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)
    with np.errstate(all="ignore"):
        values: Array = (scales[:, None, None] * pairs).astype(BFLOAT16)
    return values.view(np.uint32).reshape(-1)
