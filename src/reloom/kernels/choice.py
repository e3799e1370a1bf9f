"""Which code computes: a rule of the CPU and the shape decides, unless RELOOM_KERNELS pins one.

Nothing is timed, so every process on a machine rounds alike.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from reloom.errors import ReloomError
from reloom.kernels import openmp
from reloom.kernels.amx_check import amx_agrees
from reloom.native import library
from reloom.native.build import INSTRUCTION_SETS, MACHINE
from reloom.native.library import Library, Unsupported

VARIABLE = "RELOOM_KERNELS"
_PINS = ("native", "torch", "stock", *(name for sets in INSTRUCTION_SETS.values() for name in sets))
# A smaller linear cannot earn back the cost of the call.
LEAST_MULTIPLICATIONS = 750_000
_LARGE_WEIGHT = 2_000_000
_STREAMED_ROWS = 16  # as STREAM_TOKENS in transposed.c

_pin: ContextVar[str | None] = ContextVar("reloom_pin", default=None)


def pinned() -> str | None:
    """Gives "native" or one of its instruction sets, "torch" or "stock"; or None, to follow the rule."""
    pin = _pin.get() or os.environ.get(VARIABLE, "").strip().lower()
    if pin and pin not in _PINS:
        raise ReloomError(f"{VARIABLE} is {pin!r}, but must be one of {', '.join(_PINS)}, or unset.")
    return pin or None


@contextmanager
def pinning(pin: str) -> Iterator[None]:
    token = _pin.set(pin)
    try:
        yield
    finally:
        _pin.reset(token)


def library_for(pin: str | None) -> Library:
    """`pin` is what `pinned` gave."""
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
    if not all(openmp.FUNCTIONS):
        return "this torch has no OpenMP threads to share with them"
    try:
        found = library.load(name)
        # ATEN_CPU_CAPABILITY limits these kernels as it does torch's.
        if not name and MACHINE == "x86_64" and torch.backends.cpu.get_cpu_capability() != "AVX512":
            return library.load("avx2")
        if found.name == "amx" and not amx_agrees(found, plain := library.load("avx512_bf16")):
            why = "AMX gave wrong results in a trial"
            return why if name else plain._replace(note=why)
    except Unsupported as error:
        return str(error)
    return found


def native_pays(library: Library, dtype: torch.dtype, rows: int, weights: int, transposed: bool) -> bool:
    """Tells whether the kernels beat torch on one linear of this many weights.

    `benchmarks.fuse.rule` holds them to it.
    """
    if rows * weights < LEAST_MULTIPLICATIONS or loses_to_onednn(library, dtype):
        return False
    if dtype is torch.bfloat16 and not library.has_fast_bfloat16:
        # torch is very slow on a transposed bfloat16 weight.
        return transposed or (rows >= 4 and rows * weights >= 2_000_000)
    if dtype is torch.bfloat16 and library.name == "avx512_bf16":
        # oneDNN has the same instruction, and loses only where it reorders a transposed weight for a few rows.
        return transposed and rows <= _STREAMED_ROWS
    # Many rows must be turned into lanes and back, which a small float32 weight repays only where MKL is slow.
    if dtype is torch.float32 and rows >= 128 and weights < _LARGE_WEIGHT and not _is_mkl_slow(library):
        return False
    # One row waits for memory, so the kernels win only where MKL leaves it to one thread, as it does on AMD.
    return rows >= 2 or (library.is_amd and dtype is torch.float32 and torch.get_num_threads() > 1)


def experts_pay(library: Library, dtype: torch.dtype, rows: int, experts: int, weights: int) -> bool:
    """Tells whether the kernels beat a batched product, for experts of this many rows and weights each."""
    # A batched product gives each thread whole experts, so it is good at small ones, and at one row.
    if dtype is torch.float32 and (rows < 2 or (weights < _LARGE_WEIGHT and not _is_mkl_slow(library))):
        return False
    return native_pays(library, dtype, rows, experts * weights, transposed=True)


def _is_mkl_slow(library: Library) -> bool:
    return library.is_amd and library.name != "avx2"


def loses_to_onednn(library: Library, dtype: torch.dtype) -> bool:
    """On an Intel CPU, AVX-512 multiplies bfloat16 more slowly than float32, and oneDNN may still have AMX."""
    return dtype is torch.bfloat16 and library.name == "avx512_bf16" and not library.has_fast_bfloat16
