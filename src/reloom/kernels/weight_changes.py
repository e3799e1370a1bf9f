"""Tells whether a weight has changed since a copy of it was made, by a checksum of all its memory.

torch's version counter misses edits through `.data` and NumPy. Its copy-on-write mark does not, because
whoever asks for a writable pointer clears it. So a checksum is kept for as long as the mark stands.
"""

import ctypes
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage
from zlib_ng import zlib_ng

from reloom.kernels import private

_checksums: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_epoch = 0


def stamp_of(weight: Tensor) -> tuple[object, ...]:
    """A value that stays equal only as long as the values of this CPU tensor do."""
    global _epoch
    storage = weight.untyped_storage()
    # In this order, and with the old checksum dropped first, so that no thread pairs it with a new mark.
    checksum = _checksums.get(storage) if private.is_unwritten(weight) else None
    if checksum is None:
        with _lock:
            _epoch += _checksums.pop(storage, None) is not None
            checksum = _checksum(weight)
            # torch forbids resizing once NumPy, or a file, shares the memory.
            if storage.resizable() and private.watch_for_writes(weight):
                _checksums[storage] = checksum
    return checksum, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype


def epoch() -> int:
    """Counts the cleared marks that `stamp_of` has come upon, in any weight."""
    return _epoch


def are_unchanged(weights: Iterable[Tensor], since: int) -> bool:
    """A quick proof, for weights that were stamped during the epoch `since`. False says nothing."""
    return all(map(private.is_unwritten, weights)) and since == _epoch


def make_watchable(parameter: Tensor) -> None:
    """Moves a parameter out of a mapped file, so that its checksum can be kept. Call it before taking views."""
    if parameter.untyped_storage().resizable():
        return
    with _lock:
        if not parameter.untyped_storage().is_shared() and private.is_sole_view(parameter):
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.detach().clone()


def _checksum(weight: Tensor) -> int:
    start = private.address_of(weight) - int(weight.storage_offset()) * weight.element_size()
    memory = (ctypes.c_char * weight.untyped_storage().nbytes()).from_address(start)
    return zlib_ng.crc32(memoryview(memory))
