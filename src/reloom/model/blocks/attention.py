"""Softmax attention, with any number of key/value heads."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.errors import ReloomError
from reloom.model.blocks.base import Block, Slot, linear
from reloom.model.blocks.values import Norm, Rope


@dataclass(frozen=True, kw_only=True)
class Attention(Block):
    name = "attention"

    norm: Norm
    rope: Rope
    heads: int
    kv_heads: int
    head_size: int
    value_head_size: int = 0  # where it is not `head_size`
    value_scale: float = 1.0
    qkv_bias: bool = False
    attention_output_bias: bool = False
    qk_norm: bool = False
    qk_norm_across_heads: bool = False  # and not within each
    scaled_attention: bool = True
    attention_scale_size: int = 0  # if not 0, scores are divided by its root, and not by that of `head_size`
    attention_cap: float = 0.0  # if not 0, scores are squashed by tanh to within this of zero
    # Queries are multiplied by 1 + growth * log(1 + position // span).
    query_growth: float = 0.0
    query_growth_span: int = 0
    input_norms: bool = True
    output_norms: bool = False  # the block's output is normed before it joins the residual
    rotated: bool = True  # false in a layer that leaves out the rotary positions of the others
    window: int = 0  # how many tokens a query sees, itself included; 0 for all
    attention_sinks: bool = False  # each head has a learned logit that takes part in its softmax
    attention_gate: bool = False  # each head's output is multiplied by the sigmoid of another projection

    def __post_init__(self) -> None:
        if not self.kv_heads or self.heads % self.kv_heads or not self.head_size:
            raise ReloomError(
                f"{self.heads} attention heads of size {self.head_size} cannot share {self.kv_heads} key/value heads."
            )

    def slots(self) -> Iterator[Slot]:
        value_size = self.value_head_size or self.head_size
        if self.input_norms:
            yield from self.norm.slots("norm", self.hidden_size)
        yield from self._projection("query", self.heads)
        if self.attention_gate:
            yield from self._projection("gate", self.heads)
        yield from self._projection("key", self.kv_heads)
        yield from self._projection("value", self.kv_heads, value_size)
        if self.qk_norm:
            for name, heads in (("query_norm", self.heads), ("key_norm", self.kv_heads)):
                yield from self.norm.slots(name, self.head_size * (heads if self.qk_norm_across_heads else 1))
        if self.attention_sinks:
            yield Slot("sinks.weight", (self.heads,), {"head": self.heads})
        yield from linear("output", self.hidden_size, self.heads * value_size, self.attention_output_bias)
        if self.output_norms:
            yield from self.norm.slots("output_norm", self.hidden_size)

    def _projection(self, name: str, heads: int, size: int = 0) -> Iterator[Slot]:
        rows = heads * (size or self.head_size)
        return linear(name, rows, self.hidden_size, self.qkv_bias, head=heads, group=self.kv_heads)


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Attention):
    """Its keys and values come from the text tower's output."""

    name = "cross_attention"
