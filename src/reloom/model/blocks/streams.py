"""DeepSeek-V4's residual, which is several streams. Each block reads a learned mix of them, and writes back to all."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.base import Block, Slot
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mlp import Mlp


@dataclass(frozen=True, kw_only=True)
class Streams(Block):
    streams: int = 0  # 0 where the residual is the usual one
    stream_eps: float = 0.0
    stream_iterations: int = 0  # of the Sinkhorn steps that balance the mix between streams
    averages_streams: bool = False  # They are joined by their mean, and not by a learned mix.

    def connection(self) -> Iterator[Slot]:
        """These give the weights of reading, of writing, and of each stream in each other."""
        weights = (2 + self.streams) * self.streams
        yield Slot("streams.mix.weight", (weights, self.streams * self.hidden_size))
        yield Slot("streams.mix.bias", (weights,))
        yield from (Slot(f"streams.{name}_scale.weight", (1,)) for name in ("read", "write", "carry"))

    def join(self) -> Iterator[Slot]:
        """These make one stream of them again."""
        if self.averages_streams:
            return
        yield Slot("join.mix.weight", (self.streams, self.streams * self.hidden_size))
        yield Slot("join.mix.bias", (self.streams,))
        yield Slot("join.scale.weight", (1,))


@dataclass(frozen=True, kw_only=True)
class StreamJoin(Streams):
    def slots(self) -> Iterator[Slot]:
        return self.join()


@dataclass(frozen=True, kw_only=True)
class StreamExperts(Experts, Streams):
    hashed_tokens: int = 0  # if not 0, a table chooses the experts of each of this many tokens

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        if self.hashed_tokens:
            yield Slot("table.weight", (self.hashed_tokens, self.experts_per_token), trained=False)
        yield from self.connection()


@dataclass(frozen=True, kw_only=True)
class StreamMlp(Mlp, Streams):
    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield from self.connection()
