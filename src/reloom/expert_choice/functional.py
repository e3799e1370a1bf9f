"""The whole computation, as a function of its weights."""

import torch
from torch import Tensor

from reloom.expert_choice.arguments import (
    ActType,
    Options,
    RankBy,
    Weights,
    check_options,
    check_tensors,
)
from reloom.expert_choice.experts import run_experts
from reloom.expert_choice.routing import Routing, add_at_rows, dispatch, route


def expert_choice_moe(
    x: Tensor,
    gate: Tensor,
    bmm_weight0: Tensor,
    bmm_bias0: Tensor | None,
    bmm_weight1: Tensor,
    bmm_bias1: Tensor | None,
    act_type: ActType = "gelu",
    *,
    mask: Tensor | None = None,
    capacity: int | None = None,
    capacity_factor: float | None = None,
    rank_by: RankBy = "probability",
    residual: bool = True,
    return_routing: bool = False,
) -> Tensor | tuple[Tensor, Routing]:
    """Gives what `ExpertChoiceMoE` computes. The positional arguments are those of Paddle's `fused_ec_moe`."""
    weights = Weights(bmm_weight0, bmm_bias0, bmm_weight1, bmm_bias1)
    options = Options(act_type, capacity, capacity_factor, rank_by, residual)
    y, routing = mix(x, gate, mask, weights, options)
    return (y, routing) if return_routing else y


def mix(
    x: Tensor, gate: Tensor, mask: Tensor | None, weights: Weights, options: Options
) -> tuple[Tensor, Routing]:
    check_options(options)
    check_tensors(x, gate, mask, weights)
    positions, shares, empty = route(gate, mask, options)
    batch, length, _ = x.shape
    tokens = x.flatten(0, 1)
    rows = _by_expert(positions + torch.arange(batch, device=x.device)[:, None, None] * length)
    taken = dispatch(tokens, rows)
    if empty is not None:
        taken = taken.masked_fill(_by_expert(empty)[..., None], 0)  # a weight of 0 would not cancel a NaN
        positions = positions.masked_fill(empty, -1)
    outputs = run_experts(taken, _by_expert(shares)[..., None], weights, options.act_type)
    # Not made from x, which a vmap over the gate or the weights leaves unbatched.
    start = outputs[0].new_empty(tokens.shape)
    start = start.copy_(tokens) if options.residual else start.zero_()
    return add_at_rows(start, rows, outputs).view(x.shape), Routing(positions, shares)


def _by_expert(slots: Tensor) -> Tensor:
    """Gives `[batch, experts, capacity]` as `[experts, batch * capacity]`."""
    return slots.transpose(0, 1).flatten(1)
