"""Fused inference for transformers models.

`model_types` and `layer_shapes` say what is known about each model type, and need no torch. `plan` walks a
model and chooses an `Override` for each module that can run faster: `layers` for encoders, `fast_operators`
and `decoder_attention` for the rest. No parameter or module is ever replaced, so saving, moving and training
need no help.
"""

from importlib import import_module
from typing import TYPE_CHECKING

import reloom.runtime  # noqa: F401  (Old pickles name modules of this package that are gone.)

if TYPE_CHECKING:
    from reloom.fusion.api import can_fuse, fuse, fusion_report, unfuse

__all__ = ["can_fuse", "fuse", "fusion_report", "unfuse"]


def __getattr__(name: str) -> object:
    if name in __all__:
        return getattr(import_module("reloom.fusion.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
