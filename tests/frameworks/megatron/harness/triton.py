"""Enough of Triton to import the modules that define kernels. Launching one is an error."""

import sys
from unittest.mock import MagicMock

__version__ = "3.5.0"

language = sys.modules["triton.language"] = MagicMock()
Config = MagicMock()


class Kernel:
    def __init__(self, function):
        self.name = function.__name__

    def __getitem__(self, grid):
        raise NotImplementedError(f"{self.name} is a Triton kernel, and needs a stand-in in plain torch")


def jit(function=None, **options):
    return Kernel(function) if function else Kernel


def autotune(*args, **options):
    return lambda kernel: kernel


heuristics = autotune
