"""DeepSeek-V4's attention: to a window of tokens, and to summaries of the runs of tokens before it."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.errors import ReloomError
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.base import Slot, linear
from reloom.model.blocks.streams import Streams


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(Attention, Streams):
    """One vector for each token is the key and the value of every head."""

    query_rank: int = 0
    rotated_head_size: int
    output_groups: int  # of heads, each of which passes through a latent of its own
    output_rank: int
    summary_tokens: int = 0  # how many tokens one summary stands for; 0 if the layer has only its window
    indexed: bool = False  # summaries overlap, and an indexer chooses among them
    index_heads: int
    index_head_size: int
    index_tokens: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.output_groups or self.heads * self.head_size % self.output_groups:
            raise ReloomError(f"The outputs of {self.heads} heads cannot form {self.output_groups} groups.")

    def slots(self) -> Iterator[Slot]:
        hidden, queries, latents = (
            self.hidden_size,
            self.heads * self.head_size,
            self.output_groups * self.output_rank,
        )
        yield from self.norm.slots("norm", hidden)
        yield from linear("query_down", self.query_rank, hidden)
        yield from self.norm.slots("query_latent_norm", self.query_rank)
        yield from linear("query_up", queries, self.query_rank, head=self.heads)
        yield from linear("key", self.head_size, hidden)
        yield from self.norm.slots("key_norm", self.head_size)
        yield Slot("sinks.weight", (self.heads,), {"head": self.heads})
        yield from linear("output_down", latents, queries // self.output_groups)
        yield from linear("output", hidden, latents)
        if self.summary_tokens:
            yield from self._summary("summary", self.head_size)
        if self.indexed:
            yield from self._summary("index_summary", self.index_head_size)
            yield from linear("index_query", self.index_heads * self.index_head_size, self.query_rank)
            yield from linear("index_mix", self.index_heads, hidden)
        yield from self.connection()

    def _summary(self, name: str, size: int) -> Iterator[Slot]:
        width = size * (1 + self.indexed)
        yield from linear(f"{name}.key", width, self.hidden_size)
        yield from linear(f"{name}.gate", width, self.hidden_size)
        yield Slot(f"{name}.positions.weight", (self.summary_tokens, width))
        yield from self.norm.slots(f"{name}.norm", size)
