"""torch's OpenMP runtime, whose threads the native kernels share."""

import ctypes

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
