"""Gemma 4's second embedding, which has a small part for each layer, and the feed-forward blocks that take it in."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.base import Block, Slot, linear
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mlp import FeedForward, Mlp
from reloom.model.blocks.values import Norm


@dataclass(frozen=True, kw_only=True)
class LayerInputs(Block):
    name = "layer_inputs"

    norm: Norm
    input_layers: int
    layer_input_size: int
    layer_input_tokens: int

    def slots(self) -> Iterator[Slot]:
        width = self.input_layers * self.layer_input_size
        yield Slot("words.weight", (self.layer_input_tokens, width))
        yield from linear("projection", width, self.hidden_size)
        yield from self.norm.slots("norm", self.layer_input_size)


@dataclass(frozen=True, kw_only=True)
class _Closing(FeedForward):
    """It ends its layer by adding that layer's input, if there is one, and by scaling the whole residual."""

    layer_input_size: int = 0

    def closing(self) -> Iterator[Slot]:
        if size := self.layer_input_size:
            yield from linear("input_gate", size, self.hidden_size)
            yield from linear("input_up", self.hidden_size, size)
            yield from self.norm.slots("input_norm", self.hidden_size)
        yield Slot("layer_scale.weight", (1,), trained=False)


@dataclass(frozen=True, kw_only=True)
class ClosingMlp(Mlp, _Closing):
    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield from self.closing()


@dataclass(frozen=True, kw_only=True)
class ClosingExperts(Experts, _Closing):
    """The router, the experts and the shared expert each norm their own input. Each output is normed, and their sum."""

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot("router_input_scale.weight", (self.hidden_size,))
        yield Slot("expert_scales.weight", (self.experts,))
        for name in ("shared_norm", "shared_output_norm", "experts_output_norm"):
            yield from self.norm.slots(name, self.hidden_size)
        yield from self.closing()
