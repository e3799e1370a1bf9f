"""A mixture of experts, of which each token chooses a few."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from reloom.errors import ReloomError
from reloom.model.blocks.base import Slot, Value, linear
from reloom.model.blocks.mlp import FeedForward


@dataclass(frozen=True, kw_only=True)
class Router(Value):
    score: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalised: bool = False  # the chosen experts' weights add up to one
    scale: float = 1.0
    selection_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    group_score_experts: int = 0  # how many of its best experts score a group, if any is left out


@dataclass(frozen=True, kw_only=True)
class Experts(FeedForward):
    """A mixture of experts, which a family gives as its `feed`."""

    name = "moe"

    router: Router
    experts: int
    experts_per_token: int
    expert_size: int
    shared_expert_size: int = 0
    shared_expert_gate: bool = False
    expert_latent_size: int = 0  # if not 0, the chosen experts read and write a projection of this size
    input_norms: bool = True
    output_norms: bool = False

    def __post_init__(self) -> None:
        if not (0 < self.experts_per_token <= self.experts and self.expert_size):
            raise ReloomError(
                f"A token cannot choose {self.experts_per_token} of {self.experts} experts of size {self.expert_size}."
            )

    def slots(self) -> Iterator[Slot]:
        if self.input_norms:
            yield from self.norm.slots("norm", self.hidden_size)
        yield from linear("router", self.experts, self.hidden_size, self.mlp_bias)
        if self.router.selection_bias:
            # The load moves it, and no gradient does.
            yield Slot("selection.bias", (self.experts,), trained=False)
        if latent := self.expert_latent_size:
            yield from linear("latent_down", latent, self.hidden_size, self.mlp_bias)
            yield from linear("latent_up", self.hidden_size, latent, self.mlp_bias)
        each = list(self.projections("experts.{}.", self.expert_size, latent))
        for expert in range(self.experts):
            yield from (Slot(slot.role, slot.shape, slot.axes, expert) for slot in each)
        if self.shared_expert_size:
            yield from self.projections("shared.", self.shared_expert_size)
        if self.shared_expert_gate:
            yield from linear("shared_gate", 1, self.hidden_size)
        if self.output_norms:
            yield from self.norm.slots("output_norm", self.hidden_size)
