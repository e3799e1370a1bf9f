"""Runs every expert's MLP on that expert's tokens."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reloom.expert_choice.arguments import ActType, Weights
from reloom.expert_choice.gradient_memory import empty_gradient
from reloom.kernels import native_linear
from reloom.kernels.choice import experts_pay, library_for, pinned
from reloom.kernels.fast_linear import ACTIVATIONS, onednn_linear, onednn_takes
from reloom.kernels.private import is_being_transformed, may_be_batched_gradient
from reloom.native.library import Library, Unsupported

# For smaller matrices, one batched product beats a call for each expert.
MIN_EXPERT_ELEMENTS = 1 << 16


def run_experts(taken: Tensor, shares: Tensor, weights: Weights, act_type: ActType) -> Sequence[Tensor]:
    """Gives each expert's outputs for `[experts, slots, hidden]`, times `[experts, slots, 1]`, in the input's dtype."""
    present = [tensor for tensor in (taken, *weights) if tensor is not None]
    batched = partial(_differentiable, _batched, taken, shares, weights, act_type)
    if is_being_transformed() or not taken.is_cpu or not taken.numel() or (pin := pinned()) == "stock":
        return batched()
    if weights[0].shape[1] * weights[0].shape[2] < MIN_EXPERT_ELEMENTS:
        return batched()
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in present)):
        with suppress(Unsupported):
            library, size = library_for(pin), weights[0].shape[1:].numel()
            if pin or experts_pay(library, taken.dtype, taken.shape[1], len(taken), size):
                return _native(library, taken, shares, weights, act_type)
        return batched()
    if not all(onednn_takes(tensor.detach()) and tensor.is_contiguous() for tensor in present):
        return batched()
    return _differentiable(_TunedProduct.apply, taken, shares, weights, act_type)


def _differentiable(
    linear: Callable[..., Tensor], taken: Tensor, shares: Tensor, weights: Weights, act_type: ActType
) -> Sequence[Tensor]:
    weight0, bias0, weight1, bias1 = weights
    outputs = linear(ACTIVATIONS[act_type](linear(taken, weight0, bias0)), weight1, bias1)
    return (outputs * shares).to(taken.dtype).unbind()


def _native(
    library: Library, taken: Tensor, shares: Tensor, weights: Weights, act_type: ActType
) -> Sequence[Tensor]:
    outputs = native_linear.mlps(library, taken, weights[:2], weights[2:], act_type)
    return outputs.mul_(shares).to(taken.dtype).unbind()


def _own(bias: Tensor | None, expert: int) -> Tensor | None:
    return None if bias is None else bias[expert, 0]


def _batched(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.bmm(x, weight) if bias is None else torch.baddbmm(bias, x, weight)


class _TunedProduct(torch.autograd.Function):
    """Computes `baddbmm` for large matrices on a CPU. It reuses the memory of the weight's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        is_plain = (
            not torch.is_grad_enabled()
            and not may_be_batched_gradient(gradient)
            and all(map(onednn_takes, (gradient, x, weight)))
        )
        of_x = of_weight = None
        if for_x:
            of_x = (_product if is_plain else _batched)(gradient, weight.mT, None)
        if for_weight:
            of_weight = torch.bmm(x.mT, gradient, out=empty_gradient(weight) if is_plain else None)
        return of_x, of_weight, gradient.sum(1, keepdim=True) if for_bias else None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.stack([onednn_linear(x[e], weight[e].T, _own(bias, e), None) for e in range(len(weight))])
