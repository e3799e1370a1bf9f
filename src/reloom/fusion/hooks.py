"""Tells whether a layer may skip its sub-modules on this call: nobody has changed them or is looking."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
import transformers.modeling_utils
from torch import nn
from transformers import PreTrainedConfig

from reloom.errors import ReloomError, some
from reloom.fusion.override import Override
from reloom.kernels.private import CHILDREN, HOOKS, PRE_HOOKS, has_global_hooks, unreadable_module_state

_RECORDER = "transformers.utils.output_capturing"
# Private to transformers, as is the name that `attention_backend` reads.
_collector: Any = getattr(sys.modules.get(_RECORDER), "_active_collector", None)


class Watch:
    """Remembers a layer's modules as they were when it was fused."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.children = dict(vars(layer)[CHILDREN])
        self.inner = [(module, type(module), dict(vars(module)[CHILDREN])) for module in layer.modules()][1:]
        # transformers' activations keep their function in `act`.
        self.functions = [(state, state["act"]) for state in map(vars, layer.modules()) if "act" in state]

    def obstacle(self) -> str | None:
        """Says why the layer has to run its stock code, whatever the input, or None."""
        if vars(self.layer)[CHILDREN] != self.children:
            return _CHANGED
        for state, function in self.functions:
            if state.get("act") is not function:
                return _CHANGED
        training = self.layer.training
        for module, kind, children in self.inner:
            state = module.__dict__
            if type(module) is not kind or state[CHILDREN] != children:
                return _CHANGED
            if "forward" in state and not isinstance(state["forward"], Override):
                return _CHANGED
            if (state[HOOKS] or state[PRE_HOOKS]) and has_hooks(module):
                return "a module inside it has a forward hook"
            training = training or state["training"]
        return "it is in training mode" if training else None

    def allows_fusing(self) -> bool:
        if has_global_hooks():
            return False
        if torch.is_grad_enabled() and any(each.requires_grad for each in self.layer.parameters()):
            return False
        return self.obstacle() is None


_CHANGED = "its modules were changed after it was fused"


def has_hooks(module: nn.Module) -> bool:
    """Leaves out transformers' recording hooks, which stay installed but act only when `recorded` says so."""
    state = module.__dict__
    return bool(state[PRE_HOOKS]) or (
        bool(state[HOOKS])
        and any(getattr(hook, "__module__", None) != _RECORDER for hook in state[HOOKS].values())
    )


def recorded() -> Mapping[str, Any]:
    """Gives the outputs, such as "attentions", that transformers' hooks are collecting during this call."""
    return _collector.get() or {}


def attention_backend(config: Any) -> str | None:
    backend: str | None = config._attn_implementation
    return backend


def check_libraries() -> None:
    """Refuses a torch or transformers in which reloom cannot see hooks, or the choice of attention."""
    missing = unreadable_module_state()
    if not hasattr(_collector, "get"):
        missing.append(f"{_RECORDER}._active_collector")
    if not hasattr(PreTrainedConfig, "_attn_implementation"):
        missing.append("transformers.PreTrainedConfig._attn_implementation")
    if missing:
        raise ReloomError(
            f"cannot fuse with torch {torch.__version__} and transformers {transformers.__version__}, which lack"
            f" {some(missing)}; upgrade reloom, or run the model unfused"
        )
