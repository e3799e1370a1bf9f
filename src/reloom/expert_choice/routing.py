"""Which tokens each expert takes, and moving them there and back."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from reloom.errors import ReloomError
from reloom.expert_choice.arguments import Options
from reloom.kernels.private import assert_in_graph, is_being_transformed

Length = TypeVar("Length", int, Tensor)

TOKENS_PER_SLOT = 16  # Paddle's, whatever the number of experts
_FACTOR_UNIT = 1 << 30
_NO_CAPACITY = (
    f"gives the experts no capacity: by default each takes seq_len // {TOKENS_PER_SLOT} tokens. "
    "Set capacity or capacity_factor."
)


class Routing(NamedTuple):
    """Holds each expert's choices in each sequence, best first. Both tensors are `[batch, num_experts, capacity]`."""

    tokens: Tensor
    """Positions in the sequence; -1 in the slots that a padded sequence leaves empty."""
    weights: Tensor
    """The probabilities that scale the experts' outputs; 0 in empty slots. Gradients flow to the gate."""


def route(gate: Tensor, mask: Tensor | None, options: Options) -> tuple[Tensor, Tensor, Tensor | None]:
    """Gives positions, their weights and, given a mask, which slots are empty (`[batch, 1, capacity]`).

    An expert's positions all differ, those in empty slots too.
    """
    _, length, experts = gate.shape
    capacity = min(_slots(length, experts, options), length)
    if capacity == 0 and length > 0:
        raise ReloomError(f"A sequence of {length} tokens {_NO_CAPACITY}")
    padding = empty = None
    if mask is not None:
        padding = mask == 0
        empty = _empty_slots(length - padding.sum(1), capacity, experts, options)
        gate = gate.masked_fill(padding[..., None], 0)  # whatever it holds, NaN included, must reach nothing
    # In 16 bits so many probabilities are equal that position would decide the ranking.
    logits = gate.to(torch.promote_types(gate.dtype, torch.float32))
    probabilities = logits.softmax(-1)
    scores = (logits if options.rank_by == "logit" else probabilities).detach()
    if padding is not None:
        scores = scores.clamp(min=torch.finfo(scores.dtype).min).masked_fill(padding[..., None], -torch.inf)
    # Not topk, which breaks ties differently on each device.
    positions = scores.mT.contiguous().sort(descending=True, stable=True).indices[..., :capacity]
    weights = probabilities.mT.gather(2, positions)
    return positions, weights if empty is None else weights.masked_fill(empty, 0), empty


def _slots(length: Length, experts: int, options: Options) -> Length:
    if options.capacity is not None:
        return length * 0 + min(int(options.capacity), sys.maxsize)
    if options.capacity_factor is None:
        return length // TOKENS_PER_SLOT
    # In whole numbers, so that every device agrees, and so that 1.1 * 10 / 11 is not rounded up to 2.
    factor = max(1, int(min(options.capacity_factor, experts) * _FACTOR_UNIT) // experts)
    return (length * factor + _FACTOR_UNIT - 1) // _FACTOR_UNIT


def _empty_slots(lengths: Tensor, capacity: int, experts: int, options: Options) -> Tensor:
    slots = torch.minimum(_slots(lengths, experts, options), lengths)
    if options.capacity is None and options.capacity_factor is None:
        starved = (slots == 0) & (lengths > 0)
        is_deferred = (is_being_transformed() or lengths.is_meta) and assert_in_graph(
            ~starved.any(), f"A sequence's unpadded length {_NO_CAPACITY}"
        )
        if not (is_deferred or lengths.is_meta) and starved.any():
            row = int(starved.nonzero()[0])
            raise ReloomError(
                f"Sequence {row}, of {int(lengths[row])} tokens without padding, {_NO_CAPACITY}"
            )
    return torch.arange(capacity, device=lengths.device) >= slots[:, None, None]


def dispatch(tokens: Tensor, rows: Tensor) -> Tensor:
    """Gives `tokens[rows]`: from `[tokens, hidden]` and `[experts, slots]`, `[experts, slots, hidden]`."""
    if tokens.requires_grad and torch.is_grad_enabled():
        taken: Tensor = _Dispatch.apply(tokens, rows)  # type: ignore[no-untyped-call]
        return taken
    return _Dispatch.forward(tokens, rows)


def add_at_rows(total: Tensor, rows: Tensor, values: Sequence[Tensor]) -> Tensor:
    """Adds each expert's values to `total`, in place.

    One expert at a time: its rows all differ, so no two threads add to one row and the order of sums is fixed.
    """
    for own_rows, own_values in zip(rows.unbind(), values, strict=True):
        total.index_add_(0, own_rows, own_values)
    return total


class _Dispatch(torch.autograd.Function):
    """torch's own gradient of indexing adds repeated rows in whatever order threads arrive."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tokens: Tensor, rows: Tensor) -> Tensor:
        return torch.nn.functional.embedding(rows, tokens)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.shape = inputs[0].shape
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return add_at_rows(gradient.new_zeros(ctx.shape), ctx.saved_tensors[0], gradient.unbind()), None
