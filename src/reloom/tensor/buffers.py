"""Large buffers that threads share. Left to malloc, each is faulted in afresh or stays in one thread's heap."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import numpy as np

from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import BYTE, Array, DType

_LARGEST_UNSHARED = 1 << 20
_MAPPED_BYTES = 32 << 20  # glibc maps so much afresh and gives it back. Untouched pages cost nothing.


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # a buffer may be given back by a collection within `take`
        self.users = 0
        self.free: list[tuple[int, Array]] = []  # each with how much of it is ever used

    def take(self, room: int) -> Array:
        with self.lock:
            for index, (size, _) in enumerate(self.free):
                if size == room:
                    return self.free.pop(index)[1]
            wanted = room  # so that the pool never outgrows the most that was in use at once
            while self.free and wanted > 0:
                wanted -= self.free.pop(0)[0]
        return np.empty(max(room, _MAPPED_BYTES), BYTE)

    def give_back(self, room: int, memory: Array) -> None:
        with self.lock:
            if self.users:
                self.free.append((room, memory))


_pool = _Pool()


@contextmanager
def reusing_buffers() -> Iterator[None]:
    """Keeps the memory of dead buffers for new ones, until the block ends."""
    with _pool.lock:
        _pool.users += 1
    try:
        yield
    finally:
        with _pool.lock:
            _pool.users -= 1
            if not _pool.users:
                _pool.free.clear()


def room_for(size: int) -> int:
    """Gives the memory that a buffer of `size` bytes may hold."""
    return 1 << (size - 1).bit_length()


def new_buffer(shape: Shape, dtype: DType) -> Array:
    """It serves as `np.empty` does. Its memory is used again only when no view of it is left."""
    count = prod(shape)
    if count * dtype.itemsize <= _LARGEST_UNSHARED or not _pool.users:
        return np.empty(shape, dtype)
    memory = _pool.take(room := room_for(count * dtype.itemsize))
    # By way of a memoryview, so that numpy makes `buffer`, and not `memory`, the base of every view.
    buffer = np.frombuffer(memory.data, dtype, count)
    weakref.finalize(buffer, _pool.give_back, room, memory)
    return buffer.reshape(shape)
