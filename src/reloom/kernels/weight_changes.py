"""Tells whether a weight has changed since a copy of it was made.

torch's version counter misses edits through `.data` and NumPy. Its copy-on-write mark does not, because
whoever asks for a writable pointer clears it. So a checksum of all the memory is kept while the mark stands.
Memory that something else viewed before the mark, as through DLPack, gets no mark and is read whole on every call.
A raw pointer from before the mark leaves no such trace, so each call also audits one stripe of the memory.
"""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage
from zlib_ng import zlib_ng

from reloom.errors import ReloomError
from reloom.kernels import openmp, private
from reloom.native import library

# A stripe is one line in every STRIPES, so any write of 64 KiB in one piece touches them all.
STRIPES, _LINE = 1024, 64

_records: "weakref.WeakKeyDictionary[UntypedStorage, Record]" = weakref.WeakKeyDictionary()
# Something is known to write to these unannounced, so they are read whole on every call.
_distrusted: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
_lock = threading.Lock()
if hasattr(os, "fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Stripes:
    """Sums of the stripes of some memory. Stripe `n` is the lines at `starts + n * steps`."""

    def __init__(self, starts: NDArray[np.int64], steps: NDArray[np.int64], sums: Any = None) -> None:
        self.starts, self.steps, self.turn = starts, steps, 0
        self._lines = starts.ctypes.data, steps.ctypes.data, len(starts)
        if sums is None:
            sums = np.resize(np.frombuffer(self._sums(0, STRIPES if steps.any() else 1), np.uint64), STRIPES)
        self.sums = sums

    @classmethod
    def of(cls, start: int, size: int) -> "_Stripes":
        """Memory that is too small to have stripes is read whole each time."""
        period, step = (STRIPES * _LINE, _LINE) if size >= STRIPES * _LINE else (_LINE, 0)
        starts = start + np.append(np.arange(0, size - period, period), size - period)
        return cls(starts, np.full_like(starts, step))

    @classmethod
    def joined(cls, parts: Sequence["_Stripes"]) -> "_Stripes":
        starts, steps = (np.concatenate([*map(attrgetter(name), parts)]) for name in ("starts", "steps"))
        return cls(starts, steps, np.sum([each.sums for each in parts], axis=0))

    def matches(self, turn: int) -> bool:
        return bool(self._sums(turn, 1)[0] == self.sums.item(turn))

    def _sums(self, first: int, count: int) -> Any:
        sums = (ctypes.c_uint64 * count)()
        _sum_stripes()(*self._lines, first, count, sums, openmp.FUNCTIONS[0], torch.get_num_threads())
        return sums


@functools.cache
def _sum_stripes() -> Any:
    """Only the kernels use copies, so they have been built."""
    kernels: Any = library.small_library(library.instruction_sets()[0])
    kernels.reloom_sum_stripes.argtypes = [ctypes.c_void_p] * 8
    return kernels.reloom_sum_stripes


@dataclass(eq=False)
class Record:
    """Describes a weight's memory at one time. It has stripes for as long as its mark vouches for it."""

    checksum: int
    stripes: _Stripes | None = None


class Audit:
    """Checks, in a few calls for any number of weights, that they are still as their records say."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        parts = [stripes for each in records if (stripes := each.stripes)]
        self.stripes = _Stripes.joined(parts) if parts else None

    def passes(self, weights: Sequence[Tensor]) -> bool:
        """False says nothing. The weights must be those of the records, in their memory."""
        # In this order, so that no thread pairs an old record with a new mark.
        if not (all(map(private.is_unwritten, weights)) and all(map(attrgetter("stripes"), self.records))):
            return False
        return self.next_stripe_passes(weights)

    def next_stripe_passes(self, weights: Iterable[Tensor]) -> bool:
        """This is for a caller that has itself checked the marks, and then the records."""
        return self.stripes is None or _audit(self.stripes, weights)


def record_of(weight: Tensor) -> Record:
    """Its checksum stays equal only as long as the memory of this CPU tensor does."""
    storage = weight.untyped_storage()
    record = _records.get(storage) if private.is_unwritten(weight) else None
    if record is not None and (stripes := record.stripes) and _audit(stripes, [weight]):
        return record
    with _lock:
        _forget(storage)
        start, size = _extent(weight)
        record = Record(_checksum(weight))
        # torch forbids resizing once NumPy, or a file, shares the memory.
        is_private = storage.resizable() and private.is_sole_view(weight) and storage not in _distrusted
        if is_private and size >= _LINE and private.watch_for_writes(weight):
            record.stripes = _Stripes.of(start, size)
            _records[storage] = record
    return record


def is_read_whole(weight: Tensor) -> bool:
    """Tells whether a copy of this weight costs a checksum on every call."""
    return record_of(weight).stripes is None


def stamp_of(weight: Tensor, record: Record | None = None) -> tuple[object, ...]:
    """Gives a value that stays equal only as long as the values of this CPU tensor do."""
    checksum = (record or record_of(weight)).checksum
    return checksum, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype


def make_watchable(parameter: Tensor) -> None:
    """Moves a parameter out of a mapped file, so that its checksum can be kept. Call it before taking views."""
    if parameter.untyped_storage().resizable():
        return
    with _lock:
        if not parameter.untyped_storage().is_shared() and private.is_sole_view(parameter):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.detach().clone()


def _audit(stripes: _Stripes, weights: Iterable[Tensor]) -> bool:
    last = stripes.turn
    stripes.turn = turn = (last + 1) % STRIPES
    if stripes.matches(turn):
        return True
    with _lock:
        for weight in weights:
            record = _records.get(storage := weight.untyped_storage())
            if record is not None and record.checksum != _checksum(weight):
                _forget(storage)
                _distrusted.add(storage)
    if stripes.matches(last):  # So the write may be older than the last call.
        raise ReloomError(
            f"a weight was changed through a raw pointer, and up to {STRIPES} earlier calls may"
            " have used its old values. From now on it is checked whole on every call; write through torch instead"
        )
    return False


def _forget(storage: UntypedStorage) -> None:
    if (record := _records.pop(storage, None)) is not None:
        record.stripes = None


def _extent(weight: Tensor) -> tuple[int, int]:
    start = private.address_of(weight) - int(weight.storage_offset()) * weight.element_size()
    return start, weight.untyped_storage().nbytes()


def _checksum(weight: Tensor) -> int:
    start, size = _extent(weight)
    return zlib_ng.crc32(memoryview((ctypes.c_char * size).from_address(start)))
