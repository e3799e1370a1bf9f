"""Inkling 2's blocks. Each reads a softmax mix of the outputs before it, and ends in a short causal convolution."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.attention import Attention
from reloom.model.blocks.base import Block, Slot, linear
from reloom.model.blocks.experts import Experts


@dataclass(frozen=True, kw_only=True)
class DepthMixing(Block):
    depth_span: int  # how many layers' outputs are summed into one that later blocks choose among
    conv_kernel: int

    def convolution(self, name: str, channels: int, **axes: int) -> Slot:
        return Slot(f"{name}_conv.weight", (channels, 1, self.conv_kernel), axes)


@dataclass(frozen=True, kw_only=True)
class MixingAttention(Attention, DepthMixing):
    """It has a learned bias by distance in the place of a rope. Without a window, it reads three mixes apart."""

    is_first: bool = False  # It reads the embedding, so it has nothing to mix.
    distance_size: int
    distance_reach: int  # of the bias, in a layer without a window
    qk_clip: float  # the greatest length of a query or a key
    distance_clip: float
    # In a layer without a window, queries are multiplied by 1 + growth * log(position / start) from there on.
    late_growth: float
    late_growth_start: float

    def slots(self) -> Iterator[Slot]:
        hidden, heads, groups, size = self.hidden_size, self.heads, self.kv_heads, self.head_size
        if not self.is_first:
            yield Slot("depth_query.weight", (hidden,) if self.window else (3, hidden))
        for name in ["norm"] if self.window else ["query_input_norm", "key_input_norm", "value_input_norm"]:
            yield from self.norm.slots(name, hidden)
        for name, width in (("query", size), ("distance", self.distance_size)):
            yield from linear(name, heads * width, hidden, head=heads)
            yield Slot(f"{name}_scale.weight", (heads, width), {"head": heads})
        yield Slot("distance_table.weight", (self.distance_size, self.window or self.distance_reach))
        for name in ("key", "value"):
            yield from linear(name, groups * size, hidden, head=groups)
            if self.window:
                yield self.convolution(name, groups * size, head=groups)
            else:  # The kernel then depends on the token.
                yield Slot(f"{name}_kernel.weight", (self.conv_kernel, groups * size))
                yield from linear(f"{name}_kernel_change", groups * self.conv_kernel, hidden, head=groups)
        yield from linear("gate", heads * size, hidden, head=heads)
        yield from linear("sink", heads, hidden, head=heads)
        yield from linear("output", hidden, heads * size)
        yield self.convolution("output", hidden)


@dataclass(frozen=True, kw_only=True)
class MixingExperts(Experts, DepthMixing):
    is_last: bool = False  # It also makes the mix that the final norm reads.
    gate_cap: float  # These squash the gate's linear part, and what the gate multiplies, by tanh.
    up_cap: float

    def slots(self) -> Iterator[Slot]:
        yield Slot("depth_query.weight", (self.hidden_size,))
        yield from super().slots()
        yield self.convolution("output", self.hidden_size)
        if self.is_last:
            yield Slot("final_depth_query.weight", (self.hidden_size,))
