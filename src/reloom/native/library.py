"""Loads a library of kernels, or says why there is none."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

from reloom.native import abi, build


class Unsupported(Exception):
    """The native kernels cannot do this. The message says why, and the caller takes another path."""


class Library(NamedTuple):
    name: str
    has_fast_bfloat16: bool  # Its products are faster in bfloat16 than in float32.
    is_amd: bool
    memory: Callable[[abi.Call], int]
    run: Callable[[abi.Call], int]  # It returns 1 if there is more to do. ctypes releases the GIL meanwhile.
    facts_hold: Callable[..., int]  # It looks at Python's objects, and so keeps the GIL.
    note: str | None = None  # It says why better kernels were passed over.


def instruction_sets() -> list[str]:
    """Lists those that this CPU has and that were built, the best last."""
    detection = build.library_path(build.LIBRARIES, "cpu")
    count = _open("cpu").reloom_instruction_sets() if detection.exists() else 0
    names = list(build.INSTRUCTION_SETS.get(build.MACHINE, ()))[:count]
    return [name for name in names if build.library_path(build.LIBRARIES, name).exists()]


def load(name: str | None = None) -> Library:
    """Loads the kernels for one instruction set, or for the best."""
    if (failure := build.LIBRARIES / build.FAILURE).exists():
        why = failure.read_text(encoding="utf-8")
        raise Unsupported(f"they were not built when reloom was installed: {why}")
    if not build.library_path(build.LIBRARIES, "cpu").exists():
        raise Unsupported("they have not been built from these sources; install reloom again")
    names = instruction_sets()
    if not names or name not in (None, *names):
        raise Unsupported(
            f"this CPU, or this build, has {', '.join(names) or 'none of their instruction sets'}"
        )
    name = name or names[-1]
    return bind(name, _open(name))


def small_library(name: str) -> ctypes.CDLL | None:
    """Loads one of `build.SMALL_LIBRARIES`, if it was built and this CPU runs it."""
    path = build.library_path(build.LIBRARIES, name)
    return ctypes.CDLL(str(path)) if path.exists() and instruction_sets() else None


def bind(name: str, kernels: ctypes.CDLL) -> Library:
    for function in kernels.reloom_memory, kernels.reloom_run:
        function.argtypes, function.restype = [ctypes.POINTER(abi.Call)], ctypes.c_int64
    traits = bool(kernels.reloom_has_fast_bfloat16()), bool(kernels.reloom_is_amd())
    word = ctypes.c_void_p
    facts_hold = ctypes.PYFUNCTYPE(ctypes.c_int, word, ctypes.c_int64, word, word)(
        ("reloom_facts_hold", kernels)
    )
    return Library(name, *traits, kernels.reloom_memory, kernels.reloom_run, facts_hold)


def _open(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(build.library_path(build.LIBRARIES, name)))
    except OSError as error:
        raise Unsupported(f"they could not be loaded ({error})") from None
