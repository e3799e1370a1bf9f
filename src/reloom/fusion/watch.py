"""Tells whether a layer may skip its sub-modules on this call: nobody has changed them or is looking."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from transformers.utils import output_capturing


class Watch:
    """Remembers a layer's modules as they were when it was fused."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self.children = dict(layer._modules)
        self.inner = [(module, type(module), dict(module._modules)) for module in layer.modules()][1:]

    def obstacle(self) -> str | None:
        """Why the layer has to run its stock code, whatever the input, or None."""
        if self.layer._modules != self.children:
            return _CHANGED
        training = self.layer.training
        for module, kind, children in self.inner:
            state = module.__dict__
            if type(module) is not kind or state["_modules"] != children or "forward" in state:
                return _CHANGED
            if (state["_forward_hooks"] or state["_forward_pre_hooks"]) and has_hooks(module):
                return "a module inside it has a forward hook"
            training = training or state["training"]
        return "it is in training mode" if training else None

    def allows_fusing(self) -> bool:
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return False
        if torch.is_grad_enabled() and any(each.requires_grad for each in self.layer.parameters()):
            return False
        return self.obstacle() is None


_CHANGED = "its modules were changed after it was fused"


def has_hooks(module: nn.Module) -> bool:
    """Leaves out transformers' recording hooks, which stay installed but act only when `recorded` says so."""
    return bool(module._forward_pre_hooks) or any(
        getattr(hook, "__module__", None) != output_capturing.__name__
        for hook in module._forward_hooks.values()
    )


def recorded() -> Mapping[str, Any]:
    """The outputs, such as "attentions", that transformers' hooks are collecting during this call."""
    return output_capturing._active_collector.get() or {}  # type: ignore[no-untyped-call]
