"""Kimi's delta attention, as GLM-5.3 has it: a DeltaNet in which each channel of a key decays at its own rate."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.base import Slot, linear
from reloom.model.blocks.streams import Streams
from reloom.model.blocks.values import Norm


@dataclass(frozen=True, kw_only=True)
class ChannelDelta(Streams):
    name = "delta"

    norm: Norm
    delta_key_heads: int  # Its values have the same heads and size.
    delta_key_size: int
    delta_kernel: int
    delta_decay_limit: float = 0.0  # if not 0, a sigmoid keeps the decay's logarithm within this of zero

    def slots(self) -> Iterator[Slot]:
        hidden, heads, size = self.hidden_size, self.delta_key_heads, self.delta_key_size
        yield from self.norm.slots("norm", hidden)
        for name in ("query", "key", "value"):
            yield from linear(name, heads * size, hidden, group=heads)
        for name in ("query", "key", "value"):
            yield Slot(f"{name}_conv.weight", (heads * size, 1, self.delta_kernel), {"group": heads})
        for name in ("alpha", "gate"):
            yield from linear(f"{name}_down", size, hidden)
            yield from linear(f"{name}_up", heads * size, size, group=heads)
        yield from linear("beta", heads, hidden, group=heads)
        yield Slot("log_decay.weight", (heads,), {"group": heads})
        yield Slot("step.bias", (heads * size,), {"group": heads})
        yield from self.norm.slots("output_norm", size)
        yield from linear("output", hidden, heads * size)
        yield from self.connection()
