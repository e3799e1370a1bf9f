"""Transformer Engine in plain torch, without FP8 or context parallelism.

Parameter names, extra state and sharding follow the source of 2.20. Megatron's own wrappers run on top.
"""

from . import common, pytorch  # noqa: F401

__version__ = "2.20.0"
