"""Qwen4-Exp's blocks. Its residual is several streams, which each block reads and writes through learned gates.

The norms of the streams are stored less one by every framework, so none is marked as a scale to be recentred.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import count, islice
from math import isqrt

from reloom.errors import ReloomError
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.base import Block, Slot, linear
from reloom.model.blocks.delta_net import DeltaNet
from reloom.model.blocks.experts import Experts

MAX_NGRAM_HEADS = 1024  # in all layers together
MAX_NGRAM_BASE = 1 << 31
MAX_NGRAM_PARTS = 1 << 14


@dataclass(frozen=True, kw_only=True)
class GatedStreams(Block):
    gated_streams: int
    stream_rank: int

    def reading(self, name: str) -> Iterator[Slot]:
        width = self.gated_streams * self.hidden_size
        yield Slot(f"{name}.gain.weight", (width,))
        yield from linear(f"{name}.down", self.stream_rank, width)
        yield from linear(f"{name}.up", width, self.stream_rank)

    def connected(self, slots: Iterable[Slot]) -> Iterator[Slot]:
        """The streams' gates take the place of a block's own norm."""
        yield from (slot for slot in slots if not slot.role.startswith("norm."))
        yield from self.reading("streams")
        yield from linear("streams.write", self.gated_streams, self.gated_streams * self.hidden_size)


@dataclass(frozen=True, kw_only=True)
class GatedJoin(GatedStreams):
    """It makes one stream of them again, in the place of a final norm."""

    def slots(self) -> Iterator[Slot]:
        return self.reading("gated_join")


@dataclass(frozen=True, kw_only=True)
class GatedStreamExperts(Experts, GatedStreams):
    def slots(self) -> Iterator[Slot]:
        return self.connected(super().slots())


@dataclass(frozen=True, kw_only=True)
class GatedStreamAttention(Attention, GatedStreams):
    """An index chooses the blocks of tokens that a query sees, up to a budget of tokens."""

    index_heads: int
    index_head_size: int
    index_block_size: int
    index_budget: int

    def slots(self) -> Iterator[Slot]:
        yield from self.connected(super().slots())
        yield from linear("index_query_key", (self.index_heads + 1) * self.index_head_size, self.hidden_size)
        for name in ("index_query_norm", "index_key_norm"):
            yield from self.norm.slots(name, self.index_head_size)


@dataclass(frozen=True, kw_only=True)
class GatedStreamDeltaNet(DeltaNet, GatedStreams):
    """Some layers first add to the streams what a table holds for the hashes of the latest few tokens."""

    delta_gate: str = "silu"
    ngram_table: int = 0  # The layers that have a table count them from 1.
    ngram_length: int = 0
    ngram_heads: int = 0  # for each length from 2 on
    ngram_width: int = 0
    ngram_kernel: int = 0
    ngram_base: int = 0  # The heads' sizes are the primes from this on.
    ngram_multiple: int = 0
    ngram_seed: int = 0
    ngram_end: int = 0  # No n-gram reaches back past this token.
    ngram_parts: int = 0  # transformers stores a table in so many tensors.

    def slots(self) -> Iterator[Slot]:
        yield from self.connected(super().slots())
        if self.ngram_table:
            yield from (replace(slot, role=f"ngrams.{slot.role}") for slot in self._ngrams())

    def _ngrams(self) -> Iterator[Slot]:
        heads, width = (self.ngram_length - 1) * self.ngram_heads, self.gated_streams * self.hidden_size
        if not (
            0 < heads * self.ngram_table <= MAX_NGRAM_HEADS
            and self.ngram_base <= MAX_NGRAM_BASE
            and 0 < self.ngram_parts <= MAX_NGRAM_PARTS
            and self.ngram_multiple
        ):
            raise ReloomError(
                f"N-gram tables need from 1 to {MAX_NGRAM_HEADS:,} heads in all, of at most {MAX_NGRAM_BASE:,} "
                f"rows, a positive multiple to pad to, and from 1 to {MAX_NGRAM_PARTS:,} parts."
            )
        rows = _sum_of_primes(self.ngram_base, heads * (self.ngram_table - 1), heads)
        rows += -rows % self.ngram_multiple
        each = -(-rows // self.ngram_parts)
        for part, start in enumerate(range(0, rows, each)):
            yield Slot("table.{}.weight", (min(each, rows - start), self.ngram_width // heads), depth=part)
        yield Slot("multipliers.weight", (self.ngram_length,), trained=False)
        yield from (Slot(f"head_{name}.weight", (heads,), trained=False) for name in ("sizes", "starts"))
        yield from linear("key", width, self.ngram_width)
        yield from linear("value", self.hidden_size, self.ngram_width)
        yield from (Slot(f"{name}_gain.weight", (width,)) for name in ("key", "query", "conv"))
        yield Slot("conv.weight", (width, 1, self.ngram_kernel))


@cache
def _sum_of_primes(least: int, skipped: int, taken: int) -> int:
    primes = (n for n in count(max(least, 2)) if all(n % factor for factor in range(2, isqrt(n) + 1)))
    return sum(islice(primes, skipped, skipped + taken))
