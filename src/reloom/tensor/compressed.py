"""Arrays whose chunks can only be decompressed whole.

A chunk of a scanned array holds a strip of every layer, and a row of a transposed matrix takes a value from every
chunk. No order of work lets memory hold only a few of them, so each is unpacked once, into a scratch file.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from math import prod
from typing import Any

from reloom.storage.scratch import ScratchFile
from reloom.tensor.boxes import Box, Shape
from reloom.tensor.dtypes import Array, DType, raw
from reloom.tensor.gridded import Grid, Gridded
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import from_array, stored

_KEPT_IN_MEMORY = 64 << 10  # An array up to this size needs no file.
_AT_ONCE = 256 << 20  # Chunks of so many bytes are decompressed at one time, but always two may be.


class Unpacker:
    """The arrays of one checkpoint share its scratch file and its bound on memory."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.busy: list[int] = []  # the sizes of the chunks that are being decompressed
        self._folder: str | None = None
        self._file: ScratchFile | None = None
        _in_use.add(self)

    def __reduce__(self) -> tuple[type["Unpacker"], tuple[()]]:
        return Unpacker, ()

    def has_room(self, size: int) -> bool:
        return len(self.busy) < 2 or sum(self.busy) + size <= _AT_ONCE

    def file(self) -> ScratchFile:
        with self.changed:
            self._file = self._file or ScratchFile(self._folder)
            return self._file

    def start_file(self, folder: str | None) -> None:
        """The former file goes when the arrays in it are released."""
        self._folder, self._file = folder, None


_in_use: weakref.WeakSet[Unpacker] = weakref.WeakSet()


class Compressed(Grid):
    is_costly = True

    def __init__(
        self, shape: Shape, dtype: DType, cell: Shape, decode: Callable[[Box], Array], unpacker: Unpacker
    ) -> None:
        super().__init__(shape, dtype, cell)
        self.decode, self.unpacker = decode, unpacker
        self.nbytes, self._cell_bytes = (prod(each) * dtype.itemsize for each in (shape, cell))
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Compressed, (self.shape, self.dtype, self.cell, self.decode, self.unpacker)

    def release(self) -> None:
        self._cells: dict[Shape, Tensor] = {}
        self._started: set[Shape] = set()

    def at(self, index: Shape) -> Tensor:
        while (found := self._cells.get(index)) is None:
            if (chosen := self._choose(index)) is not None:
                self._unpack(chosen)
        return found

    def _choose(self, wanted: Shape) -> Shape | None:
        """While another thread has the wanted cell, this one takes the next, which both will need soon."""
        unpacker = self.unpacker
        with unpacker.changed:
            while wanted not in self._cells:
                later = (each for each in self.indices((0,) * len(self.shape), self.shape) if each >= wanted)
                free = next((each for each in later if each not in self._started), None)
                if free is not None and unpacker.has_room(self._cell_bytes):
                    self._started.add(free)
                    unpacker.busy.append(self._cell_bytes)
                    return free
                unpacker.changed.wait()
        return None

    def _unpack(self, index: Shape) -> None:
        starts = tuple(map(int.__mul__, index, self.cell))
        sizes = tuple(map(min, self.cell, map(int.__sub__, self.shape, starts)))
        try:
            values = self.decode((starts, sizes))
            if self.nbytes <= _KEPT_IN_MEMORY:
                self._cells[index] = from_array(values)
            else:
                file = self.unpacker.file()
                self._cells[index] = stored(file, file.add(raw(values)), sizes, self.dtype)
        except BaseException:
            self._started.discard(index)
            raise
        finally:
            with self.unpacker.changed:
                self.unpacker.busy.remove(self._cell_bytes)
                self.unpacker.changed.notify_all()


def compressed_in(tensors: Iterable[Tensor]) -> set[Compressed]:
    """Gives the arrays that reading `tensors` unpacks. With no such checkpoint open, it looks at nothing."""
    found: set[Compressed] = set()
    waiting = list(tensors) if _in_use else []
    while waiting:
        tensor = waiting.pop()
        if not isinstance(tensor, Gridded):
            waiting += tensor.inputs()
        elif isinstance(tensor.grid, Compressed):
            found.add(tensor.grid)
    return found
