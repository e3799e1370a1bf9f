"""Quantised matrices with scales for each row: per-channel FP8, and packed INT4."""

from dataclasses import dataclass

import numpy as np

from reloom.tensor.computed import Dequantised, round_into
from reloom.tensor.dtypes import FLOAT32, Array, bits
from reloom.tensor.lazy import Tensor

PER_WORD = 8  # values of INT4 in an int32, the first in its lowest bits

_STEP = 1 << 17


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
        for top in range(0, rows, step := max(1, _STEP // columns)):
            codes, scales = (tensor.narrow(0, top, min(top + step, rows)).read() for tensor in inputs)
            values = table.take(bits(codes).view(np.uint8), axis=0).reshape(len(codes), -1)[
                :, skip : skip + columns
            ]
            with np.errstate(all="ignore"):
                products = values * scales.astype(FLOAT32).take(groups, axis=1)
            round_into(out[top : top + step], products, self.name)
