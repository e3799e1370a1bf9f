"""A layer's call, and two ways to run a chain of them: torch's ops on packed tokens, and the stock code.

Like `native_run`, each returns the last layer's hidden states as `[batch, length, width]`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from reloom.fusion import packing
from reloom.fusion.block import Step
from reloom.fusion.watch import attention_backend
from reloom.kernels.fast_linear import onednn_takes

if TYPE_CHECKING:
    from reloom.fusion.stack import LayerForward


class Call(NamedTuple):
    """A layer and its arguments by name. Only the first call of a chain has the real hidden states."""

    layer: "LayerForward"
    given: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        hidden: Tensor = self.given[self.layer.names[0]]
        return hidden.transpose(0, 1) if self.layer.shape.time_first else hidden

    @property
    def mask(self) -> Any:
        if not self.layer.shape.time_first:
            return self.given.get("attention_mask")
        padding = self.given.get("encoder_padding_mask")
        return None if padding is None else ~padding[:, None, None]

    @property
    def has_known_mask(self) -> bool:
        mask, shape = self.mask, self.layer.shape
        if mask is None:
            return shape.positions != "disentangled"
        batch, length = self.hidden.shape[:2]
        if type(mask) is not Tensor or mask.dim() != 4 or mask.shape[3] != length:
            return False
        if mask.shape[0] not in (1, batch) or mask.shape[2] not in (1, length):
            return False
        takes_booleans = shape.time_first or attention_backend(self.layer.config) == "sdpa"
        is_flags = shape.positions == "disentangled" or (takes_booleans and mask.dtype is torch.bool)
        return is_flags or mask.is_floating_point()

    @property
    def needs_gradient(self) -> bool:
        if not torch.is_grad_enabled():
            return False
        values = (
            each for value in self.given.values() for each in (value if type(value) is tuple else (value,))
        )
        return any(isinstance(each, Tensor) and each.requires_grad for each in values)

    def without_cache(self) -> "Call":
        """For a trial, which must leave nothing behind."""
        return Call(self.layer, {name: value for name, value in self.given.items() if name != "cache"})

    @property
    def is_causal(self) -> bool:
        """Whether attention is causal when there is no mask."""
        causal = self.given.get("is_causal")
        if causal is None:
            causal = vars(self.layer.block.attention).get("is_causal")
        return bool(causal) and attention_backend(self.layer.config) == "sdpa"


def run_stock(calls: Sequence[Call]) -> Tensor:
    first = calls[0].layer
    hidden: Tensor = calls[0].given[first.names[0]]
    for layer, given in calls:
        output = layer.stock(**given | {layer.names[0]: hidden})
        hidden = output if first.shape.returns is None else output[0]
    return hidden.transpose(0, 1) if first.shape.time_first else hidden


def run_torch(calls: Sequence[Call], packs_weights: bool) -> Tensor:
    """For shapes whose layers all get the same arguments."""
    first = calls[0]
    hidden, shape = first.hidden, first.layer.shape
    angles = first.given.get("sinusoidal_pos") if shape.positions == "rotary" else None
    if angles is not None:
        angles = angles[:, 0].expand(*hidden.shape[:2], -1)
    bias, steps, results = first.given.get("position_bias"), list[Step](), []
    for part, tokens in packing.arrange(hidden, first.mask, bias, first.is_causal, first.layer.skip_padding):
        rows = tokens.pack(hidden[part])
        if not steps:
            like = rows if packs_weights and onednn_takes(rows) else None
            steps = [call.layer.block.bind(like) for call in calls]
        part_angles = None if angles is None else tokens.pack(angles[part])
        for step in steps:
            rows = step(rows, tokens, part_angles)
        results.append(tokens.unpack(rows))
    return results[0] if len(results) == 1 else torch.cat(results)
