"""The dense feed-forward block."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.base import Block, Slot, linear
from reloom.model.blocks.values import Activation, Norm


@dataclass(frozen=True, kw_only=True)
class FeedForward(Block):
    """What a dense block and a block of experts share."""

    norm: Norm
    activation: Activation
    gated: bool = False
    mlp_bias: bool = False

    def projections(self, prefix: str, size: int, width: int = 0) -> Iterator[Slot]:
        width = width or self.hidden_size
        if self.gated:
            yield from linear(f"{prefix}gate", size, width, self.mlp_bias)
        yield from linear(f"{prefix}up", size, width, self.mlp_bias)
        yield from linear(f"{prefix}down", width, size, self.mlp_bias)


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    name = "mlp"

    ffn_size: int
    input_norms: bool = True
    output_norms: bool = False

    def slots(self) -> Iterator[Slot]:
        if self.input_norms:
            yield from self.norm.slots("norm", self.hidden_size)
        yield from self.projections("", self.ffn_size)
        if self.output_norms:
            yield from self.norm.slots("output_norm", self.hidden_size)
