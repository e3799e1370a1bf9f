"""Muse Spark's two blocks. Each norms its output, and mixes that with the residual by a learned gate."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.attention import Attention
from reloom.model.blocks.base import Slot
from reloom.model.blocks.experts import Experts


@dataclass(frozen=True, kw_only=True)
class GatedResidualAttention(Attention):
    """Its queries, keys and each head's output are normed without a scale, and so is the model's embedding."""

    query_scale: float = 1.0
    residual_temperature: float = 1.0  # It divides the residual's gate before the sigmoid.
    output_norm_eps: float = 0.0

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot("residual_gate.weight", (self.hidden_size,))


@dataclass(frozen=True, kw_only=True)
class GatedResidualExperts(Experts):
    """The experts' latent is normed, and so is each one's output."""

    logit_multiplier: float = 1.0  # It applies to the router's logits, and to the LM head's too.

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield from self.norm.slots("latent_norm", self.expert_latent_size)
        # These two scale before a norm. Every framework stores them less one, so neither is ever recentred.
        yield Slot("expert_gain.weight", (self.expert_latent_size,))
        yield Slot("output_gain.weight", (self.hidden_size,))
        yield Slot("residual_gate.weight", (self.hidden_size,))
