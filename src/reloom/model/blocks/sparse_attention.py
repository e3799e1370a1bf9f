"""DeepSeek's sparse attention: latent attention over the few tokens that a small indexer scores highest."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.errors import ReloomError
from reloom.model.blocks.base import Slot, linear
from reloom.model.blocks.latent_attention import LatentAttention


@dataclass(frozen=True, kw_only=True)
class SparseAttention(LatentAttention):
    index_heads: int
    index_head_size: int
    index_tokens: int  # how many a query attends to
    index_norm_eps: float
    index_rope_interleaved: bool = False
    index_borrowed: bool = (
        False  # the layer has no indexer, and attends to the tokens that the layer before does
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.query_rank:
            raise ReloomError(
                "Sparse attention needs a q_lora_rank, since its indexer reads the query's latent."
            )

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        if not self.index_borrowed:
            size = self.index_head_size
            yield from linear("index_query", self.index_heads * size, self.query_rank)
            yield from linear("index_key", size, self.hidden_size)
            yield Slot("index_key_norm.weight", (size,), is_norm_scale=True)
            yield Slot("index_key_norm.bias", (size,))
            yield from linear("index_mix", self.index_heads, self.hidden_size)
