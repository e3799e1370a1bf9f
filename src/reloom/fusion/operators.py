"""Faster linears, activations and norms, which fit into any model without touching its control flow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from reloom.fusion.override import Override, is_stock
from reloom.kernels.fast_linear import Activation, FastLinear, is_being_transformed

# Spelled out in transformers as eight separate ops, each a pass over the widest tensor of the layer.
_SLOW_TANH_GELUS = {"NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "BloomGelu"}
_ACTIVATIONS: dict[str, Activation] = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    **dict.fromkeys(_SLOW_TANH_GELUS, "gelu_tanh"),
}
_RMS_NORMS = {"T5LayerNorm", "LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"}


def activation_name(activation: object) -> Activation | None:
    """What `FastLinear` calls this activation, if it can apply it."""
    known = isinstance(activation, nn.Module) and is_stock(activation)
    return _ACTIVATIONS.get(type(activation).__name__) if known else None


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__ in _RMS_NORMS and is_stock(module)


def weight_and_bias(module: Any) -> tuple[Tensor, Tensor | None]:
    """Reads around `Module.__getattr__`, which costs a short input several percent of its time."""
    own = module._parameters
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (module.weight, module.bias)


def fast_operator(module: nn.Module) -> Override | None:
    if not is_stock(module):
        return None
    if type(module) in (nn.Linear, Conv1D):
        return LinearForward(module)
    if type(module).__name__ in _SLOW_TANH_GELUS:
        return TanhGeluForward(module)
    return RmsNormForward(module) if is_rms_norm(module) else None


class _Operator(Override):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.kind = type(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if (
            kwargs
            or module.training
            or type(module) is not self.kind  # a parametrization was added
            or is_being_transformed()
            or (torch.is_grad_enabled() and any(t.requires_grad for t in (*args, *module.parameters())))
        ):
            return self.stock(*args, **kwargs)
        return self.fast(*args)

    def fast(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class LinearForward(_Operator):
    description = "fast linear"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.linear = FastLinear()

    def fast(self, x: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self.module)
        return self.linear(x, weight.T if self.kind is Conv1D else weight, bias)


class TanhGeluForward(_Operator):
    description = "one-op GELU"

    def fast(self, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")


class RmsNormForward(_Operator):
    description = "one-op RMS norm"

    def fast(self, x: Tensor) -> Tensor:
        return rms_norm(self.module, x)


def rms_norm(module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    # In half precision each family rounds at places of its own.
    if x.dtype is weight.dtype is torch.float32:
        return torch.rms_norm(x, weight.shape, weight, module.variance_epsilon)
    normed: Tensor = type(module).forward(module, x)
    return normed
