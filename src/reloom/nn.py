"""PyTorch layers. They need the `torch` extra."""

from importlib import import_module
from typing import TYPE_CHECKING

from reloom.expert_choice.functional import expert_choice_moe
from reloom.expert_choice.layer import ExpertChoiceMoE
from reloom.expert_choice.routing import Routing

if TYPE_CHECKING:
    from reloom.fusion.pickling import FusedForward

__all__ = ["ExpertChoiceMoE", "FusedForward", "Routing", "expert_choice_moe"]

# Pickles then name this module, which stays, and not the private ones.
ExpertChoiceMoE.__module__ = Routing.__module__ = expert_choice_moe.__module__ = __name__


def __getattr__(name: str) -> object:
    if name == "FusedForward":  # It needs transformers, which the layers do not.
        return import_module("reloom.fusion.pickling").FusedForward
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
