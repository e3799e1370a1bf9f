"""Which code computes: whichever is measured to be fastest here, unless RELOOM_KERNELS pins one."""

import functools
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter

import torch

from reloom.errors import ReloomError
from reloom.kernels import openmp
from reloom.native import library
from reloom.native.build import INSTRUCTION_SETS, MACHINE
from reloom.native.library import Library, Unsupported

VARIABLE = "RELOOM_KERNELS"
_PINS = ("native", "torch", "stock", *(name for sets in INSTRUCTION_SETS.values() for name in sets))
# Another way must win every round by this much, so that noise seldom decides.
_ROUNDS, _MARGIN = 4, 0.97

_pin: ContextVar[str | None] = ContextVar("reloom_pin", default=None)
_chosen: dict[Hashable, str] = {}


def pinned() -> str | None:
    """ "native" or one of its instruction sets, "torch" or "stock"; None to measure."""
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
    try:
        found = library.load(name)
        # ATEN_CPU_CAPABILITY limits these kernels as it does torch's.
        if not name and MACHINE == "x86_64" and torch.backends.cpu.get_cpu_capability() != "AVX512":
            found = library.load("avx2")
    except Unsupported as why:
        return str(why)
    return found if all(openmp.FUNCTIONS) else "this torch has no OpenMP threads to share with them"


def fastest(work: Hashable, tokens: int, trials: Callable[[], Mapping[str, Callable[[], object]]]) -> str:
    """The name of the fastest trial, or of the first in a tie.

    It is measured once in a process for each kind of `work`, number of threads and fourfold range of `tokens`.
    """
    key = work, min(tokens, 1024).bit_length() + 1 >> 1, torch.get_num_threads()
    return _chosen.get(key) or _chosen.setdefault(key, _measure(trials()))


def _measure(trials: Mapping[str, Callable[[], object]]) -> str:
    usual, *rivals = trials
    seconds = dict.fromkeys(trials, math.inf)
    for _ in range(_ROUNDS):
        if not rivals or torch.are_deterministic_algorithms_enabled():
            return usual
        for name in (usual, *rivals):
            for _ in range(2):  # the first may have to remake a copy of the weights, or warm a cache
                start = perf_counter()
                trials[name]()
                seconds[name] = min(seconds[name], perf_counter() - start)
        rivals = [name for name in rivals if seconds[name] < _MARGIN * seconds[usual]]
    return min(rivals, key=seconds.__getitem__, default=usual)
