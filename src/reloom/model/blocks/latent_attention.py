"""DeepSeek's attention, whose keys and values, and often its queries, pass through a narrow latent."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.attention import Attention
from reloom.model.blocks.base import Slot, linear


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """`head_size` is that of a query: its unrotated part, then its rotated part."""

    query_rank: int = 0  # 0 where the queries are projected directly
    kv_rank: int
    rotated_head_size: int
    latent_norm_eps: float = 0.0  # where it differs from `norm_eps`

    def slots(self) -> Iterator[Slot]:
        hidden, heads, queries = self.hidden_size, self.heads, self.heads * self.head_size
        keys_and_values = heads * (self.head_size - self.rotated_head_size + self.value_head_size)
        yield from self.norm.slots("norm", hidden)
        if self.query_rank:
            yield from linear("query_down", self.query_rank, hidden, self.qkv_bias)
            yield from self.norm.slots("query_latent_norm", self.query_rank)
            yield from linear("query_up", queries, self.query_rank, head=heads)
        else:
            yield from linear("query_direct", queries, hidden, head=heads)
        yield from linear("kv_down", self.kv_rank + self.rotated_head_size, hidden, self.qkv_bias)
        yield from self.norm.slots("kv_latent_norm", self.kv_rank)
        yield from linear("kv_up", keys_and_values, self.kv_rank, head=heads)
        yield from linear("output", hidden, heads * self.value_head_size, self.attention_output_bias)
