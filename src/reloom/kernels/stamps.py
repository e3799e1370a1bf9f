"""Tells for certain whether a weight has changed since a copy of it was made.

torch's version counter misses edits through `.data` and NumPy. Its copy-on-write mark does not, because
whoever asks for a writable pointer clears it. Memory that an array may already point to is checksummed.
"""

import ctypes
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage
from zlib_ng import zlib_ng

from reloom.kernels import private

_marks: weakref.WeakKeyDictionary[UntypedStorage, object] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_epoch = 0


def stamp_of(weight: Tensor) -> tuple[object, ...]:
    """A value that stays equal only as long as the values of this CPU tensor do."""
    global _epoch
    storage = weight.untyped_storage()
    # In this order, and with the old mark dropped first, so that no thread pairs it with a new watch.
    mark = _marks.get(storage) if private.is_unwritten(weight) else None
    if mark is None:
        with _lock:
            if not private.is_unwritten(weight):
                _epoch += _marks.pop(storage, None) is not None
            # torch forbids resizing once NumPy, or a file, shares the memory.
            if storage not in _marks and storage.resizable() and private.watch_for_writes(weight):
                _marks[storage] = object()
            mark = _marks.get(storage)
    return mark or _checksum(weight), weight.storage_offset(), weight.shape, weight.stride(), weight.dtype


def epoch() -> int:
    """Counts the changes that `stamp_of` has come upon, in any weight."""
    return _epoch


def are_unchanged(weights: Iterable[Tensor], since: int) -> bool:
    """A quick proof, for weights that were stamped during the epoch `since`. False says nothing."""
    return all(map(private.is_unwritten, weights)) and since == _epoch


def make_watchable(parameter: Tensor) -> None:
    """Moves a parameter out of a mapped file, so that its stamp needs no checksum. Call it before taking views."""
    if parameter.untyped_storage().resizable():
        return
    with _lock:
        if not parameter.untyped_storage().is_shared() and private.is_sole_view(parameter):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.detach().clone()


def _checksum(weight: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(weight.shape, weight.stride(), strict=True))
    memory = (ctypes.c_char * ((last + 1) * weight.element_size())).from_address(private.address_of(weight))
    return zlib_ng.crc32(memoryview(memory))
