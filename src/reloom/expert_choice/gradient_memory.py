"""Memory for the weights' gradients on a CPU, reused from step to step.

A stack of experts is too large for malloc to recycle, and faulting in fresh pages for its gradient can take
longer than computing it.
"""

import weakref
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

_spares: weakref.WeakKeyDictionary[UntypedStorage, deque[NDArray[np.uint8]]] = weakref.WeakKeyDictionary()


def empty_gradient(weight: Tensor) -> Tensor:
    """Gives `torch.empty_like`, in the memory of an earlier gradient of `weight` if no tensor uses that any more."""
    spare = _spares.setdefault(weight.untyped_storage(), deque(maxlen=1))
    try:
        memory = spare.pop()
    except IndexError:
        memory = None
    if memory is None or memory.nbytes != weight.nbytes:
        memory = np.empty(weight.nbytes, np.uint8)
    lent = memory[:]  # lives exactly as long as the tensor's storage
    weakref.finalize(lent, spare.append, memory)
    return torch.from_numpy(lent).view(weight.dtype).view(weight.shape)


def release_gradient_memory() -> None:
    _spares.clear()
