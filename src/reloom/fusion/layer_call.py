"""A fused layer's settings, and one call of it. Each path runs a chain of such calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reloom.fusion.hooks import Watch, attention_backend
from reloom.fusion.layer_parts import Block
from reloom.fusion.layer_shapes import Shape
from reloom.fusion.masks import Sight
from reloom.fusion.override import Override, argument_names
from reloom.kernels.operands import Precision


class FusedLayer(Override):
    description = "fused layer"
    # These kinds of call have passed a trial, each up to a length. Otherwise `mismatch` says how one failed.
    checked: frozenset[tuple[object, int]] = frozenset()
    mismatch: str | None = None
    # The first layer of a chain notes, for the report, why the native kernels did not run its last call, and
    # which tokens of its last masked call saw themselves and whether the others were skipped.
    detour: str | None = None
    last_padding: tuple[Tensor, bool] | None = None

    def __init__(
        self,
        module: nn.Module,
        shape: Shape,
        config: Any,
        skip_padding: bool | None,
        precision: Precision | None,
    ) -> None:
        super().__init__(module)
        self.block = Block(module, shape)
        self.watch = Watch(module)
        self.shape, self.config, self.skip_padding, self.precision = shape, config, skip_padding, precision
        self.names = argument_names(module)
        # The native path keeps its descriptions of the chains that start here.
        self.descriptions: dict[object, Any] = {}


class Call(NamedTuple):
    """Holds a layer and its arguments by name. Only the first call of a chain has the real hidden states."""

    layer: FusedLayer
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
    def sight(self) -> Sight:
        mask, layer = self.mask, self.layer
        is_eager = attention_backend(layer.config) != "sdpa"
        if mask is not None and layer.shape.positions == "disentangled":
            return Sight(mask.bool(), causal=False, blind_gives_zeros=False)
        if mask is not None and layer.shape.time_first:  # It fills the scores with their dtype's minimum.
            mask = torch.where(mask, 0, torch.finfo(self.hidden.dtype).min).to(self.hidden.dtype)
        is_flags = mask is not None and mask.dtype is torch.bool and "position_bias" not in self.given
        return Sight(mask, self.is_causal, is_flags and not is_eager, is_eager)

    @property
    def sight_key(self) -> object:
        """Is equal for the calls of a chain that have the same sight."""
        return id(self.given.get("attention_mask")), self.is_causal

    @property
    def angles(self) -> Any:
        positions = self.layer.shape.positions
        return self.given.get(
            {"rope": "position_embeddings", "rotary": "sinusoidal_pos"}.get(positions or "", "")
        )

    def cosines_and_sines(self) -> Sequence[Tensor]:
        """Each is `[batch or 1, length, head size]`."""
        angles: Any = self.angles
        if self.layer.shape.positions == "rotary":  # RoFormer gives sines, then cosines, one for each pair.
            angles = angles[:, 0].repeat_interleave(2, dim=-1).chunk(2, dim=-1)[::-1]
        return tuple(angles)

    @property
    def has_known_angles(self) -> bool:
        angles = self.angles
        return self.layer.shape.positions != "rope" or (
            type(angles) is tuple
            and len(angles) == 2
            and all(
                type(each) is Tensor and each.shape[2:] == (self.layer.block.head_size,) for each in angles
            )
        )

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

    def add_position_bias(self) -> None:
        """T5's first layer makes the bias, and hands it to the others."""
        attention, hidden = self.layer.block.attention, self.hidden
        owns_table = self.layer.shape.positions == "bias_table" and attention.has_relative_attention_bias
        if owns_table and self.given.get("position_bias") is None:
            length = hidden.shape[1]
            self.given["position_bias"] = attention.compute_bias(length, length, device=hidden.device)

    def without_cache(self) -> "Call":
        """Gives the call for a trial, which must leave nothing behind."""
        return Call(self.layer, {name: value for name, value in self.given.items() if name != "cache"})

    @property
    def is_causal(self) -> bool:
        """Tells whether attention is causal when there is no mask."""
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
