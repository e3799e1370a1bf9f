"""MiniMax-M3's attention, in which an index may choose the blocks of tokens that a query sees."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.attention import Attention
from reloom.model.blocks.base import Slot


@dataclass(frozen=True, kw_only=True)
class IndexedAttention(Attention):
    indexed: bool = False
    index_heads: int = 0
    index_head_size: int = 0
    index_block_size: int = 0
    index_blocks: int = 0
    index_local_blocks: int = 0  # The nearest so many are always among them.

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        size = self.index_head_size
        # No gradient reaches the index. Every framework stores its norms less one, so they are not marked as scales.
        for name, rows in (("query", self.index_heads * size), ("key", size)) if self.indexed else ():
            yield Slot(f"index_{name}.weight", (rows, self.hidden_size), trained=False)
            yield Slot(f"index_{name}_norm.weight", (size,), trained=False)
