"""The blocks before a tower's first layer and after its last."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from reloom.model.blocks.base import Block, Slot, linear
from reloom.model.blocks.values import Norm
from reloom.model.roles import OUTPUT, OUTPUT_BIAS, Kind, Part


@dataclass(frozen=True, kw_only=True)
class Embedding(Block):
    name = "embedding"

    norm: Norm
    vocab_size: int
    positions: Literal["learned", "rotary", "relative", "none"]
    max_positions: int = 0
    token_types: int = 0
    task_types: int = 0
    embedding_norm: bool = False
    scaled_embedding: bool = False  # by hidden_size ** 0.5

    def slots(self) -> Iterator[Slot]:
        tables = {
            "words": self.vocab_size,
            "positions": self.max_positions if self.positions == "learned" else 0,
            "token_types": self.token_types,
            "tasks": self.task_types,
        }
        yield from (Slot(f"{name}.weight", (rows, self.hidden_size)) for name, rows in tables.items() if rows)
        if self.embedding_norm:
            yield from self.norm.slots("norm", self.hidden_size)


@dataclass(frozen=True, kw_only=True)
class RelativePositions(Block):
    """T5's bias by distance, which all layers of a tower add to their attention."""

    name = "relative_positions"

    heads: int
    relative_buckets: int
    relative_distance: int

    def slots(self) -> Iterator[Slot]:
        yield Slot("weight", (self.relative_buckets, self.heads))


@dataclass(frozen=True, kw_only=True)
class FinalNorm(Block):
    norm: Norm

    def slots(self) -> Iterator[Slot]:
        return self.norm.slots("final_norm", self.hidden_size)


@dataclass(frozen=True, kw_only=True)
class Heads(Block):
    norm: Norm
    kind: Kind
    vocab_size: int
    parts: frozenset[Part] = frozenset()  # always decided from the tensors
    tied: bool = False  # the LM head's matrix is the word embedding
    scaled_logits: bool = False  # by hidden_size ** -0.5
    logit_cap: float = 0.0  # if not 0, logits are squashed by tanh to within this of zero
    labels: int = 0
    output_tokens: int = 0  # if not 0, only this many of the first tokens have logits

    def slots(self) -> Iterator[Slot]:
        hidden, is_encoder = self.hidden_size, self.kind == "encoder"
        if "lm_head" in self.parts and is_encoder:
            yield from linear("lm_head.transform", hidden, hidden, bias=True)
            yield from self.norm.slots("lm_head.norm", hidden)
            yield Slot(OUTPUT_BIAS, (self.vocab_size,))
        if "lm_head" in self.parts and not self.tied:
            yield Slot(OUTPUT, (self.vocab_size, hidden), used_rows=min(self.output_tokens, self.vocab_size))
        outputs = {"pooler": hidden, "next_sentence": 2, "span_head": 2}
        for part in sorted(self.parts - {"lm_head"}):
            yield from linear(part, outputs.get(part, self.labels), hidden, bias=is_encoder)
