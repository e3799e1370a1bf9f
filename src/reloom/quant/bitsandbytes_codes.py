"""Rounds weights to bitsandbytes' codes and peaks, for `--like`."""

from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from reloom.quant.scaling import STEP, FromWeights, finite
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32, Array
from reloom.tensor.lazy import Tensor

LARGEST_INT8 = 127


class Blocks(NamedTuple):
    """Each block of a flat matrix has a peak, and each value the code of the nearest share of that peak."""

    size: int
    table: tuple[float, ...]
    of_peaks: "Blocks | None" = None  # The peaks may be quantised in their turn.

    def peaks(self, values: Array, name: str) -> Array:
        return finite(np.maximum.reduceat(np.abs(values), np.arange(0, len(values), self.size)), name)

    def rounded(self, values: Array, peaks: Array) -> tuple[Array, Array]:
        """Gives the codes, and the values that they stand for."""
        table, each = np.array(self.table, FLOAT32), np.repeat(peaks, self.size)[: len(values)]
        order = np.argsort(table, kind="stable").astype(np.uint8)
        edges = (table[order][1:] + table[order][:-1]) / 2
        codes = order[np.searchsorted(edges, values / np.where(each > 0, each, 1))]
        return codes, table[codes] * each


@dataclass(frozen=True, slots=True)
class FourBitPart(FromWeights):
    """It is one of the flat tensors that are stored for a matrix."""

    rounding: Blocks
    part: Literal["codes", "peaks", "outer peaks"]

    @property
    def _unit(self) -> int:
        """So many values are quantised without regard to any others."""
        return self.rounding.size * (self.rounding.of_peaks.size if self.rounding.of_peaks else 1)

    @property
    def _each(self) -> int:
        return {"codes": 2, "peaks": self.rounding.size, "outer peaks": self._unit}[self.part]

    def _span(self) -> tuple[int, int]:
        start, stop = self.starts[0] * self._each, (self.starts[0] + self.size) * self._each
        return start - start % self._unit, min(stop + -stop % self._unit, self.source.size)

    def _needed(self) -> Tensor:
        (start, stop), width = self._span(), prod(self.source.shape[1:])
        return self.source.narrow(0, start // width, -(-stop // width))

    def fill(self, out: Array) -> None:
        (start, stop), step, squares = self._span(), max(1, STEP // self._unit) * self._unit, np.zeros(2)
        wide = cast(self.source, FLOAT32, self.name)
        for at in range(start, stop, step):
            values = np.concatenate([block.copy() for block in wide.blocks(at, min(at + step, stop))])
            found, stood_for = self._quantised(values)
            first = at // self._each - self.starts[0]
            low, high = max(-first, 0), min(len(found), len(out) - first)
            out[first + low : first + high] = found[low:high]
            if stood_for is not None:
                exact, lost = (each[2 * low : 2 * high] for each in (values, stood_for - values))
                squares += np.vdot(lost, lost), np.vdot(exact, exact)
        self._note(*squares)

    def _quantised(self, values: Array) -> tuple[Array, Array | None]:
        stored = peaks = self.rounding.peaks(values, self.name)
        if outer := self.rounding.of_peaks:
            if self.part == "outer peaks":
                return outer.peaks(peaks, self.name), None
            stored, peaks = outer.rounded(peaks, outer.peaks(peaks, self.name))
        if self.part == "peaks":
            return stored, None
        codes, stood_for = self.rounding.rounded(values, peaks)
        codes = np.append(codes, np.zeros(len(codes) % 2, np.uint8))
        return codes[::2] << 4 | codes[1::2], stood_for


@dataclass(frozen=True, slots=True)
class EightBitPart(FromWeights):
    """These are the codes, or with one axis each row's peak."""

    def _needed(self) -> Tensor:
        return self.source.narrow(0, self.starts[0], self.starts[0] + self.shape[0])

    def fill(self, out: Array) -> None:
        needed, squares = cast(self._needed(), FLOAT32, self.name), np.zeros(2)
        for top in range(0, len(out), step := max(1, STEP // needed.shape[1])):
            values = needed.narrow(0, top, min(top + step, len(out))).read()
            peaks = finite(np.abs(values).max(axis=1), self.name)
            if out.ndim == 1:
                out[top : top + step] = peaks
                continue
            values, peaks = values[:, self.starts[1] :][:, : out.shape[1]], peaks[:, None]
            out[top : top + step] = codes = np.rint(values / np.where(peaks > 0, peaks, 1) * LARGEST_INT8)
            lost = codes * peaks / LARGEST_INT8 - values
            squares += np.vdot(lost, lost), np.vdot(values, values)
        self._note(*squares)
