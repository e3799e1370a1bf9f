"""GLM-5.3's sparse attention, whose indexer scores pools of neighbouring tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.base import Slot, linear
from reloom.model.blocks.sparse_attention import SparseAttention
from reloom.model.blocks.streams import Streams


@dataclass(frozen=True, kw_only=True)
class PooledAttention(SparseAttention, Streams):
    index_pool: int  # how many tokens one pool has
    index_keeps_tail: bool = True  # A query also attends to its own pool, which is not yet full.

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot("index_pool_positions.weight", (self.index_pool, self.index_head_size))
        yield from linear("index_pool_gate", self.index_head_size, self.hidden_size)
        yield from self.connection()
