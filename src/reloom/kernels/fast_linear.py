"""Linear layers for inference on torch's ops: oneDNN for a few rows where that is safe, and `F.linear` elsewhere.

oneDNN's ops are private to torch. They give no gradient without raising, ignore autocast and accept few
dtypes, so `FastLinear` decides on every call and its callers need not. No weight is packed ahead, because such a
copy would miss a write through a raw pointer.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from reloom.kernels.private import has_dispatch_mode, is_being_transformed

Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "quick_gelu"]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_POST_OPS: dict[Activation | None, tuple[str, list[float], str]] = {
    None: ("none", [], ""),
    "gelu": ("gelu", [], "none"),
    "gelu_tanh": ("gelu", [], "tanh"),
    "relu": ("relu", [], ""),
    "silu": ("swish", [], ""),
}

# oneDNN beats `F.linear` only on a few rows of a large weight.
FEW_ROWS, LEAST_WEIGHTS = range(4, 33), 800_000
# Longer inputs run in pieces, so that the set of kernels is finite.
MAX_ROWS = 4096
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def kernel_rows(rows: int) -> int:
    """Gives `rows`, rounded up to one of the row counts that kernels are built for (98 up to `MAX_ROWS`).

    oneDNN compiles and keeps a kernel for every shape it meets.
    """
    if rows <= 8:
        return rows
    step = 4 if rows <= 32 else 8 if rows <= 128 else max(16, 1 << (rows.bit_length() - 5))
    return -(-rows // step) * step


@dataclass(frozen=True)
class FastLinear:
    """Computes `activation(x @ weight.T + bias) + add`. Pickles of reloom 0.1 hold this name."""

    activation: Activation | None = None

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, add: Tensor | None = None
    ) -> Tensor:
        is_fast = _suits_onednn(x, weight, bias)
        y = (onednn_linear if is_fast else _portable)(x, weight, bias, self.activation)
        return y if add is None else y + add


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        weight.numel() >= LEAST_WEIGHTS
        and onednn_takes(x)
        and not (x.is_nested or has_dispatch_mode())
        and weight.dim() == 2
        and x.shape[-1:] == weight.shape[1:]
        and x.shape[:-1].numel() in FEW_ROWS
        and all(
            _is_plain(each, x.dtype) and each.is_contiguous() for each in (weight, bias) if each is not None
        )
        and (bias is None or bias.shape == weight.shape[:1])
    )


def onednn_takes(x: Tensor) -> bool:
    """Tells whether oneDNN may compute with this input, here and now."""
    return (
        not is_being_transformed()
        and _is_plain(x, x.dtype)
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
        and _onednn_works(x.dtype)
    )


def _is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.dtype is dtype
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad and torch.is_grad_enabled())
    )


@functools.cache
def _onednn_works(dtype: torch.dtype) -> bool:
    """Tries every private op once: what exists, and for which dtype, varies with the CPU and with torch."""
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return False
    weight = torch.linspace(-1, 1, 32 * 16, dtype=dtype, device="cpu").view(32, 16)
    x, bias = weight[10:14], weight[:, 0].contiguous()
    tolerance = 1e-5 if dtype is torch.float32 else 5e-2
    try:
        pairs = [[way(x, weight, bias, each) for way in (onednn_linear, _portable)] for each in _POST_OPS]
    except (AttributeError, RuntimeError, TypeError):
        return False
    return all(torch.allclose(found, wanted, atol=tolerance, rtol=tolerance) for found, wanted in pairs)


def _portable(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None) -> Tensor:
    y = F.linear(x, weight, bias)
    return y if activation is None else ACTIVATIONS[activation](y)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation | None) -> Tensor:
    """This is only for tensors that `onednn_takes`."""
    if activation is not None and activation not in _POST_OPS:
        return ACTIVATIONS[activation](onednn_linear(x, weight, bias, None))
    rows = x.numel() // x.shape[-1]
    if x.dim() >= 2 and rows <= MAX_ROWS and rows == kernel_rows(rows):
        y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, *_POST_OPS[activation])
        return y
    flat, pieces = x.reshape(rows, -1), []
    for start in range(0, rows, MAX_ROWS):
        piece = flat[start : start + MAX_ROWS]
        spare = kernel_rows(len(piece)) - len(piece)
        padded = F.pad(piece, (0, 0, 0, spare)) if spare else piece
        pieces.append(onednn_linear(padded, weight, bias, activation)[: len(piece)])
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(*x.shape[:-1], -1)
