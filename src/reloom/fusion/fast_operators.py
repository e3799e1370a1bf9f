"""Faster linears, activations and norms, which fit into any model without touching its control flow."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from reloom.fusion.override import Override, is_stock, override_of
from reloom.kernels import fast_linear, native_linear
from reloom.kernels.choice import fastest, library_for, pinned
from reloom.kernels.fast_linear import Activation, FastLinear
from reloom.kernels.operands import Precision, is_plain
from reloom.kernels.private import PARAMETERS, is_being_transformed
from reloom.kernels.weight_changes import make_watchable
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
_RMS_NORMS = {"T5LayerNorm", "LlamaRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm", "EuroBertRMSNorm"}


def activation_name(activation: object) -> Activation | None:
    """What `FastLinear` calls this activation, if it can apply it."""
    known = isinstance(activation, nn.Module) and is_stock(activation)
    return _ACTIVATIONS.get(type(activation).__name__) if known else None


def is_rms_norm(module: nn.Module) -> bool:
    return type(module).__name__ in _RMS_NORMS and is_stock(module)


def resembles_rms_norm(module: nn.Module) -> bool:
    """Enough for a layer, whose trial run checks the arithmetic."""
    settings = vars(module)
    return is_rms_norm(module) or (
        type(module).__name__.endswith("RMSNorm")
        and list(settings[PARAMETERS]) == ["weight"]
        and isinstance(settings.get("variance_epsilon", settings.get("eps")), float)
    )


def rms_settings(norm: Any) -> tuple[Tensor, float, float]:
    """The gain, the epsilon, and what is added to the gain."""
    settings = vars(norm)
    offset = 1.0 if "Gemma" in type(norm).__name__ else 0.0
    return settings[PARAMETERS]["weight"], settings.get("variance_epsilon", settings.get("eps")), offset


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

    def __init__(self, module: nn.Module, precision: Precision | None) -> None:
        super().__init__(module)
        self.linear, self.native, self.precision = FastLinear(), native_linear.NativeLinear(), precision

    def fast(self, x: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self.module)
        if not (is_plain(weight) and is_plain(x) and len(shape := weight.shape) == 2) or x.is_nested:
            return self.ordinary(x)
        transposed, pin = self.kind is Conv1D, pinned()
        rows = x.numel() // max(shape[not transposed], 1)
        if rows * shape[0] * shape[1] < fast_linear.MIN_MULTIPLICATIONS and not self.precision:
            return self.ordinary(x)
        form = shape, weight.dtype, transposed
        if id(self) not in _alike[form]:
            _alike[form][id(self)] = self

        def wins(path: str) -> bool:
            return bool(pin) or fastest((path, form), rows, lambda: self._trials(path, form, x, rows)) == path

        try:
            library = library_for(pin)
            if self.precision or wins("native"):
                return self.native(library, x, weight, bias, self.precision, transposed)
        except Unsupported:
            if fast_linear.onednn_takes(x) and wins("torch"):
                return self.packed(x)
        return self.ordinary(x)

    def ordinary(self, x: Tensor) -> Tensor:
        y: Tensor = self.stock(x)
        return y

    def packed(self, x: Tensor) -> Tensor:
        weight, bias = weight_and_bias(self.module)
        make_watchable(weight)
        return self.linear(x, weight.T if self.kind is Conv1D else weight, bias)

    def unrounded(self, x: Tensor) -> Tensor:
        return self.native(library_for(None), x, *weight_and_bias(self.module), None, self.kind is Conv1D)

    def _trials(self, path: str, form: Hashable, x: Tensor, rows: int) -> dict[str, Callable[[], object]]:
        """A few rows wait for memory, so they are timed on all such layers in turn. One would stay in the cache."""
        others = [each() for each in _alike[form].valuerefs()] if rows <= _FEW_ROWS else []
        layers = [each for each in others if each is not self and each and each._can_stand_in(form)]
        layers = [self, *layers[:_MOST_TIMED_LAYERS]]
        own = LinearForward.unrounded if path == "native" else LinearForward.packed
        return {
            path: lambda: [own(each, x) for each in layers],
            "stock": lambda: [each.ordinary(x) for each in layers],
        }

    def _can_stand_in(self, form: Hashable) -> bool:
        if type(self.module) is not self.kind or self.precision or override_of(self.module) is not self:
            return False
        weight, bias = weight_and_bias(self.module)
        is_usable = all(
            is_plain(each) and each.dtype is weight.dtype for each in (weight, bias) if each is not None
        )
        return is_usable and (weight.shape, weight.dtype, self.kind is Conv1D) == form


_FEW_ROWS, _MOST_TIMED_LAYERS = 16, 24
# The linears that have been called, by the form of their weights.
_alike: defaultdict[Hashable, WeakValueDictionary[int, LinearForward]] = defaultdict(WeakValueDictionary)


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
