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

    def projections(self, prefix: str, size: int) -> Iterator[Slot]:
        if self.gated:
            yield from linear(f"{prefix}gate", size, self.hidden_size, self.mlp_bias)
        yield from linear(f"{prefix}up", size, self.hidden_size, self.mlp_bias)
        yield from linear(f"{prefix}down", self.hidden_size, size, self.mlp_bias)


@dataclass(frozen=True, kw_only=True)
class Mlp(FeedForward):
    name = "mlp"

    ffn_size: int

    def slots(self) -> Iterator[Slot]:
        yield from self.norm.slots("norm", self.hidden_size)
        yield from self.projections("", self.ffn_size)
