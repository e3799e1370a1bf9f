"""FP8 and packed INT4 with a scale for each group of a row, for each row, or for the whole matrix."""

from dataclasses import dataclass, field

import numpy as np

from reloom.quant.scaling import (
    BAND,
    LARGEST_FP8,
    STEP,
    FoundScales,
    FromWeights,
    group_peaks,
    in_steps,
    peak_of,
    round_to_fp8,
    scales_for,
)
from reloom.tensor import compiled
from reloom.tensor.boxes import Shape
from reloom.tensor.compiled import Scales
from reloom.tensor.computed import Dequantised, round_into
from reloom.tensor.dtypes import FLOAT32, Array, bits
from reloom.tensor.lazy import BLOCK_BYTES, Tensor

LARGEST_INT4 = 7  # -8 is left unused, so that dequantised weights give the same scales again
PER_WORD = 8  # values of INT4 in an int32, the first in its lowest bits


@dataclass(frozen=True, slots=True)
class ScaledRows(Dequantised):
    """Its blocks are one row high, too small for a table each. The codes are FP8, or int32 that hold INT4 plus 8."""

    def inputs(self) -> list[Tensor]:
        (top, left), (rows, columns) = self.starts, self.shape

        def covering(tensor: Tensor, each: int) -> Tensor:
            return tensor.narrow(0, top, top + rows).narrow(1, left // each, -(-(left + columns) // each))

        return [
            covering(self.codes, PER_WORD if self.codes.dtype == np.int32 else 1),
            covering(self.scales, self.block[1]),
        ]

    def fill(self, out: Array) -> None:
        (rows, columns), left, width = self.shape, self.starts[1], self.block[1]
        groups = np.arange(left, left + columns) // width - left // width
        inputs, every_byte = self.inputs(), np.arange(256, dtype=np.uint8)
        if self.codes.dtype == np.int32:
            table, skip = (
                np.stack([every_byte & 15, every_byte >> 4], axis=1).astype(FLOAT32) - 8,
                left % PER_WORD,
            )
        else:
            table, skip = every_byte.view(self.codes.dtype).astype(FLOAT32), 0
        for top in range(0, rows, step := max(1, (BAND if compiled.library() else STEP) // columns)):
            codes, scales = (tensor.narrow(0, top, min(top + step, rows)).read() for tensor in inputs)
            arguments = out[top : top + step], codes, Scales(scales, width, left % width)
            if compiled.from_fp8(*arguments) or (
                codes.dtype == np.int32 and not skip and compiled.from_nibbles(*arguments, is_float=False)
            ):
                continue
            values = table.take(bits(codes).view(np.uint8), axis=0).reshape(len(codes), -1)[
                :, skip : skip + columns
            ]
            with np.errstate(all="ignore"):
                products = values * scales.astype(FLOAT32).take(groups, axis=1)
            round_into(out[top : top + step], products, self.name)


@dataclass(frozen=True, slots=True)
class GroupScales(FoundScales):
    width: int  # which divides the row
    largest: int  # of the codes

    def _needed(self) -> Tensor:
        return self._blocks((1, self.width), self.starts, tuple(map(int.__add__, self.starts, self.shape)))

    def of(self, values: Array) -> Array:
        return scales_for(group_peaks(values, self.width), self.largest, self.dtype, self.name)

    def _compute(self, out: Array) -> None:
        needed = self._needed()
        for top in range(0, len(out), step := max(1, BAND // needed.shape[1])):
            out[top : top + step] = self.of(needed.narrow(0, top, min(top + step, len(out))).read())


@dataclass(frozen=True, slots=True)
class WholeScale(FromWeights):
    _known: list[Array] = field(default_factory=list, compare=False, repr=False)  # every window of codes asks

    def _needed(self) -> Tensor:
        return self._blocks(self.source.shape, (0, 0), (1, 1))

    def fill(self, out: Array) -> None:
        if not self._known:
            self._known.append(scales_for(peak_of(self._needed()), LARGEST_FP8, self.dtype, self.name))
        out[...] = self._known[0]


@dataclass(frozen=True, slots=True)
class GroupCodes(FromWeights):
    """FP8, or int32 that each hold eight values of INT4 plus 8."""

    scales: Tensor
    block: Shape

    @property
    def block_bytes(self) -> int:
        return 4 * BLOCK_BYTES

    @property
    def _each(self) -> int:
        return PER_WORD if self.dtype == np.int32 else 1

    def _needed(self) -> Tensor:
        return self._blocks((1, self._each), self.starts, tuple(map(int.__add__, self.starts, self.shape)))

    def _groups(self) -> tuple[Array, Array]:
        """Gives the scale's row and column for each of the window's."""
        (top, left), (rows, columns) = (self.starts[0], self.starts[1] * self._each), self._needed().shape
        return np.arange(top, top + rows) // self.block[0], np.arange(left, left + columns) // self.block[1]

    def inputs(self) -> list[Tensor]:
        rows, columns = self._groups()
        scales = self.scales.narrow(0, int(rows[0]), int(rows[-1]) + 1)
        return [self._needed(), scales.narrow(1, int(columns[0]), int(columns[-1]) + 1)]

    def fill(self, out: Array) -> None:
        (needed, stored), rows, width = self.inputs(), self._groups()[0], self.block[1]
        skip, squares = self.starts[1] * self._each % width, np.zeros(2)
        # Whole groups tell their own scales, which spares reading them twice.
        own = stored if isinstance(stored, GroupScales) and not skip and not needed.shape[1] % width else None
        read = None if own else stored.read()
        rounding = _round_to_int4 if self._each > 1 else round_to_fp8
        for top in range(0, len(out), step := max(1, 2 * BAND // needed.shape[1])):
            values = needed.narrow(0, top, min(top + step, len(out))).read()
            if own:
                self._leave(self.starts[0] + top, scales := own.of(values), values.shape[1])
            elif read is not None:
                scales = read[rows[top : top + step] - rows[0]]
            rounding(bits(out)[top : top + step], values, Scales(scales, width, skip), squares)
        self._note(*squares)


def _round_to_int4(out: Array, values: Array, scales: Scales, squares: Array) -> None:
    if compiled.to_nibbles(out, values, scales, squares, is_float=False):
        return
    for rows, exact, divisors in in_steps(values, scales):
        with np.errstate(all="ignore"):
            rounded = np.rint(exact / divisors)
            lost = rounded * divisors - exact
            squares += np.vdot(lost, lost), np.vdot(exact, exact)
        codes = np.zeros((len(exact), out.shape[1] * PER_WORD), np.uint8)
        codes[:, : exact.shape[1]] = rounded + 8
        out[rows] = (codes[:, ::2] | codes[:, 1::2] << 4).view("<u4")
