"""A tensor whose indices along one axis, seen as [groups, a, b, run], are read as [groups, b, a, run]."""

from dataclasses import dataclass, replace

import numpy as np

from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import Array, DType, bits
from reloom.tensor.lazy import Change, Tensor


@dataclass(frozen=True, slots=True)
class Regrouped(Tensor):
    source: Tensor  # whole groups along `axis`
    axis: int
    group: tuple[int, int, int]  # a, b and run
    skip: int = 0  # indices that come before this window

    @property
    def block_bytes(self) -> int:
        return self.source.block_bytes

    def _window(self, starts: Shape, sizes: Shape) -> Tensor:
        period, source = self.group[0] * self.group[1] * self.group[2], self.source
        skip = (self.skip + starts[self.axis]) % period
        for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            if axis == self.axis:
                start, size = self.skip + start - skip, skip + size + -(skip + size) % period
            source = source.narrow(axis, start, start + size)
        return replace(self, shape=sizes, source=source, skip=skip)

    def map_leaves(self, change: Change, dtype: DType) -> Tensor:
        return replace(self, dtype=dtype, source=self.source.map_leaves(change, dtype))

    def fill(self, out: Array) -> None:
        order = np.arange(self.source.shape[self.axis]).reshape(-1, *self.group).swapaxes(1, 2).ravel()
        wanted = order[self.skip : self.skip + self.shape[self.axis]]
        np.take(bits(self.source.read()), wanted, self.axis, out=bits(out), mode="clip")
