"""Megatron needs these names on import."""

import contextlib


class CudaRNGStatesTracker:
    pass


def activation_recompute_forward(**options):
    return contextlib.nullcontext()
