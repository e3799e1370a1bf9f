"""torch's OpenMP runtime, whose threads the native kernels share."""

import ctypes
import os
from functools import partial

import torch

from reloom.kernels import private


def _address(name: str) -> int | None:
    try:
        return ctypes.cast(ctypes.CDLL(private.openmp_client())[name], ctypes.c_void_p).value
    except (AttributeError, OSError):
        return None


# These are in the order of c/program.h. LLVM's and Intel's runtimes answer to GNU's names too.
FUNCTIONS = tuple(
    map(_address, ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"))
)

# GNU's threads do not survive a fork, and a child that has inherited their pool waits for them for ever. So the
# pool is let go first, and each process makes a new one when it next needs it.
if hasattr(os, "fork") and (_pause := _address("omp_pause_resource_all")):
    _SOFT = 1
    os.register_at_fork(before=partial(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(_pause), _SOFT))
elif all(FUNCTIONS):  # An older runtime cannot let go, but one thread needs no pool.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
