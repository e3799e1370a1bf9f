"""Faster linears, activations and norms, which fit into any model without touching its control flow."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from reloom.fusion.override import Override, is_stock
from reloom.kernels import native_linear
from reloom.kernels.choice import LEAST_MULTIPLICATIONS, library_for, native_pays, pinned
from reloom.kernels.fast_linear import Activation, FastLinear
from reloom.kernels.operands import Operands, Precision, is_plain, rounds_to
from reloom.kernels.private import PARAMETERS, is_being_transformed
from reloom.native.library import Unsupported

# Spelled out in transformers as eight separate ops, each a pass over the widest tensor of the layer.
_SLOW_TANH_GELUS = {"NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "BloomGelu"}
_ACTIVATIONS: dict[str, Activation] = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "QuickGELUActivation": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    **dict.fromkeys(_SLOW_TANH_GELUS, "gelu_tanh"),
}
# Even a pin leaves a smaller product to torch.
LEAST_PINNED_MULTIPLICATIONS = 400_000
_RMS_NORMS = {"T5LayerNorm", "LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "EuroBertRMSNorm"}


def activation_name(activation: object) -> Activation | None:
    """Gives what `FastLinear` calls this activation, if it can apply it."""
    known = isinstance(activation, nn.Module) and is_stock(activation)
    return _ACTIVATIONS.get(type(activation).__name__) if known else None


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__ in _RMS_NORMS and is_stock(module)


def resembles_rms_norm(module: nn.Module) -> bool:
    """Checks enough for a layer, whose trial run checks the arithmetic."""
    settings = vars(module)
    return is_rms_norm(module) or (
        type(module).__name__.endswith("RMSNorm")
        and list(settings[PARAMETERS]) == ["weight"]
        and isinstance(settings.get("variance_epsilon", settings.get("eps")), float)
    )


def rms_settings(norm: Any) -> tuple[Tensor, float, float]:
    """Gives the gain, the epsilon, and what is added to the gain."""
    settings = vars(norm)
    offset = 1.0 if "Gemma" in type(norm).__name__ else 0.0
    return norm.weight, settings.get("variance_epsilon", settings.get("eps")), offset


def weight_and_bias(module: Any) -> tuple[Tensor, Tensor | None]:
    """Reads around `Module.__getattr__`, which costs a short input several percent of its time."""
    own = module.__dict__[PARAMETERS]
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (module.weight, module.bias)


def fast_operator(module: nn.Module, precision: Precision | None) -> Override | None:
    if not is_stock(module):
        return None
    if type(module) in (nn.Linear, Conv1D):
        return LinearForward(module, precision)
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
            or pinned() == "stock"
            or (torch.is_grad_enabled() and any(t.requires_grad for t in (*args, *module.parameters())))
        ):
            return self.stock(*args, **kwargs)
        return self.fast(*args)

    def fast(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class LinearForward(_Operator):
    description = "fast linear"
    _declined: object = None  # The rule left the last such call to torch.

    def __init__(self, module: nn.Module, precision: Precision | None) -> None:
        super().__init__(module)
        self.native, self.precision = native_linear.NativeLinear(), precision

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Deciding again would make a small linear a tenth slower than stock.
        if self._declined and not (kwargs or is_being_transformed()) and self._declined == _kind_of(*args):
            return type(self.module).forward(self.module, *args)
        return super().__call__(*args, **kwargs)

    def fast(self, x: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self.module)
        if not (is_plain(weight) and is_plain(x) and len(shape := weight.shape) == 2) or x.is_nested:
            return self.ordinary(x)
        transposed, pin, size = self.kind is Conv1D, pinned(), shape[0] * shape[1]
        rows = x.numel() // max(shape[not transposed], 1)
        if rows * size < LEAST_MULTIPLICATIONS and not (pin or self.precision):
            self._declined = _kind_of(x)
            return self.ordinary(x)
        is_forced = pin and rows * size >= LEAST_PINNED_MULTIPLICATIONS
        try:
            library = library_for(pin)
            if (
                is_forced
                or rounds_to(library, self.precision)
                or native_pays(library, x.dtype, rows, size, transposed)
            ):
                return self.native(library, x, weight, bias, self.precision, transposed)
            self._declined = _kind_of(x)
        except Unsupported:
            if not transposed:
                return FastLinear()(x, weight, bias)
        return self.ordinary(x)

    def ordinary(self, x: Tensor) -> Tensor:
        y: Tensor = self.stock(x)
        return y

    def prepare(self) -> None:
        weight, bias = weight_and_bias(self.module)
        with suppress(Unsupported):
            operands = Operands(library_for(pinned()), weight.dtype, self.precision)
            operands.linear(weight, bias, self.kind is Conv1D)


def _kind_of(x: Tensor) -> object:
    return x.numel(), x.dtype, torch.get_num_threads()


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
    if x.dtype is weight.dtype is torch.float32 and type(module).__name__ in _RMS_NORMS:
        return torch.rms_norm(x, weight.shape, weight, module.variance_epsilon)
    normed: Tensor = type(module).forward(module, x)
    return normed
