"""Gated DeltaNet: linear attention after a short causal convolution."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.errors import ReloomError
from reloom.model.blocks.base import Block, Slot, linear
from reloom.model.blocks.values import Activation, Norm


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Block):
    """A group is one key head, with the value heads that share it."""

    name = "delta"

    norm: Norm
    activation: Activation  # of the convolution
    delta_key_heads: int
    delta_key_size: int
    delta_value_heads: int
    delta_value_size: int
    delta_kernel: int

    def __post_init__(self) -> None:
        if self.delta_value_heads % self.delta_key_heads:
            raise ReloomError(
                f"{self.delta_value_heads} DeltaNet value heads cannot share {self.delta_key_heads} key heads."
            )

    def slots(self) -> Iterator[Slot]:
        groups, heads = self.delta_key_heads, self.delta_value_heads
        keys, values = groups * self.delta_key_size, heads * self.delta_value_size
        convolved = {"query": keys, "key": keys, "value": values}
        yield from self.norm.slots("norm", self.hidden_size)
        for name, rows in (convolved | {"gate": values, "beta": heads, "alpha": heads}).items():
            yield from linear(name, rows, self.hidden_size, group=groups)
        for name, rows in convolved.items():
            yield Slot(f"{name}_conv.weight", (rows, 1, self.delta_kernel), {"group": groups})
        yield Slot("log_decay.weight", (heads,), {"group": groups})
        yield Slot("step.bias", (heads,), {"group": groups})
        yield from self.norm.slots("output_norm", self.delta_value_size)
        yield from linear("output", self.hidden_size, values)
