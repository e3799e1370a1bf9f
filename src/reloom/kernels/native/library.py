"""Loads the library that suits this CPU, or says why there is none."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from reloom.errors import ReloomError
from reloom.kernels import private
from reloom.kernels.choice import VARIABLE
from reloom.kernels.native import abi, build

# LLVM's and Intel's runtimes answer to GNU's names too.
_OPENMP = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")


class Unsupported(Exception):
    """The native kernels cannot do this. The message says why, and the caller takes another path."""


class Library(NamedTuple):
    name: str
    memory: Callable[[abi.Call], int]
    run: Callable[[abi.Call], None]  # ctypes releases the GIL meanwhile
    openmp: tuple[int | None, ...]


def library_for(pin: str | None) -> Library:
    """`pin` is what `choice.pinned` gave."""
    if pin in ("torch", "stock"):
        raise Unsupported(f"{VARIABLE} is {pin!r}")
    found = _load(None if pin == "native" else pin)
    if isinstance(found, Library):
        return found
    if pin is not None:
        raise ReloomError(f"{VARIABLE} asks for the {pin} kernels, but {found}.")
    raise Unsupported(found)


@functools.cache
def _load(name: str | None) -> Library | str:
    if (failure := build.LIBRARIES / build.FAILURE).exists():
        return f"they were not built when reloom was installed: {failure.read_text(encoding='utf-8')}"
    if not build.library_path(build.LIBRARIES, "cpu").exists():
        return "they have not been built from these sources; install reloom again"
    try:
        names = instruction_sets()
        if not names or name not in (None, *names):
            return f"this CPU, or this build, has {', '.join(names) or 'none of their instruction sets'}"
        # So that ATEN_CPU_CAPABILITY limits these kernels as it does torch's.
        limited = "avx2" in names and torch.backends.cpu.get_cpu_capability() != "AVX512"
        name = name or ("avx2" if limited else names[-1])
        kernels = ctypes.CDLL(str(build.library_path(build.LIBRARIES, name)))
    except OSError as error:
        return f"they could not be loaded ({error})"
    try:
        client = ctypes.CDLL(private.openmp_client())
        openmp = tuple(ctypes.cast(client[function], ctypes.c_void_p).value for function in _OPENMP)
    except (AttributeError, OSError):
        return "this torch has no OpenMP threads to share with them"
    for function, result in (kernels.reloom_memory, ctypes.c_int64), (kernels.reloom_run, None):
        function.argtypes, function.restype = [ctypes.POINTER(abi.Call)], result
    return Library(name, kernels.reloom_memory, kernels.reloom_run, openmp)


def instruction_sets() -> list[str]:
    """Those that this CPU has and that were built, the best last."""
    detection = build.library_path(build.LIBRARIES, "cpu")
    count = ctypes.CDLL(str(detection)).reloom_instruction_sets() if detection.exists() else 0
    names = list(build.INSTRUCTION_SETS.get(build.MACHINE, ()))[:count]
    return [name for name in names if build.library_path(build.LIBRARIES, name).exists()]
