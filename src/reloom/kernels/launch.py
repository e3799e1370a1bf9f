"""Runs a program on a batch, in one native call."""

import ctypes
from array import array
from collections import deque
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reloom.kernels import openmp
from reloom.kernels.private import address_of
from reloom.kernels.program import Program
from reloom.native import abi
from reloom.native.library import Library, Unsupported

# A larger batch runs in parts, which keeps the workspace in the cache.
TOKENS_PER_THREAD = 256
_WORKSPACE_BYTES = 32 << 20
_WORK_PER_THREAD = 1 << 32  # multiplications

# One workspace is kept between calls, because faulting in fresh pages can take longer than using them.
_spare: deque[tuple[NDArray[np.uint8], int]] = deque(maxlen=1)


class Batch(NamedTuple):
    """Says which tokens of `[sequences, length]` are computed. c/program.h explains the fields."""

    sequences: int
    length: int
    longest: int
    places: Tensor | None = None
    starts: Tensor | None = None

    def blank(self, width: int) -> Tensor:
        """Makes a tensor to store results in, with zeros at the tokens that are not computed."""
        is_whole = self.places is None or len(self.places) == self.sequences * self.length
        make = torch.empty if is_whole else torch.zeros
        return make(self.sequences, self.length, width, dtype=torch.float32, device="cpu")


def run(library: Library, program: Program, batch: Batch, tensors: Mapping[Hashable, Tensor | None]) -> None:
    """The caller vouches for the tensors' shapes. All are float32, but int32 spans and int64 ids."""
    arguments = array("q", bytes(8 * abi.ARGUMENT_WORDS * len(program.tensors)))
    for name, number in program.tensors.items():
        if (tensor := tensors[name]) is not None:
            words = array("q", (address_of(tensor), *tensor.stride()))
            arguments[number * abi.ARGUMENT_WORDS : number * abi.ARGUMENT_WORDS + len(words)] = words
    sequences, length, longest, places, starts = batch
    threads = torch.get_num_threads()
    part = min(TOKENS_PER_THREAD * threads, max(_WORKSPACE_BYTES // (256 * program.features), 1) * 64)
    capacity = max(longest, min(part, sequences * longest))
    call = abi.Call(
        *(ctypes.addressof(program.steps), len(program.steps), program.features, arguments.buffer_info()[0]),
        *(sequences, length, *(0 if each is None else address_of(each) for each in (places, starts))),
        *(longest, program.head_size, capacity, threads, _WORK_PER_THREAD * threads, 0, 0, 0, 0),
        *openmp.FUNCTIONS,
    )
    memory, call.memory = workspace = _workspace(library.memory(call))
    while library.run(call):  # It returns about ten times a second, so that Python can act on Ctrl-C.
        pass
    if len(memory) <= 2 * _WORKSPACE_BYTES:
        _spare.append(workspace)
    if call.has_bad_id:
        raise Unsupported("an id is not in its table")


def _workspace(size: int) -> tuple[NDArray[np.uint8], int]:
    """Gives memory that no other call is using, and an aligned address in it."""
    try:
        if len((spare := _spare.pop())[0]) >= size + 64:
            return spare
    except IndexError:
        pass
    memory = np.empty(size + 64, np.uint8)
    return memory, memory.ctypes.data + -memory.ctypes.data % 64


def release_workspace() -> None:
    _spare.clear()
