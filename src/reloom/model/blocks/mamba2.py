"""Mamba-2: a selective state space after a short causal convolution."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.errors import ReloomError
from reloom.model.blocks.base import Block, Slot, linear
from reloom.model.blocks.values import Norm


@dataclass(frozen=True, kw_only=True)
class StateSpace(Block):
    """The heads of a group share what writes to the state and what reads from it, which the paper calls B and C."""

    mamba_heads: int
    mamba_head_size: int
    mamba_groups: int
    mamba_state_size: int
    mamba_kernel: int
    mamba_norm_eps: float  # of the gated norm before the output; 0 if there is none

    def __post_init__(self) -> None:
        if not self.mamba_groups or self.mamba_heads % self.mamba_groups:
            raise ReloomError(f"{self.mamba_heads} Mamba heads cannot form {self.mamba_groups} groups.")

    def state_space(self) -> Iterator[Slot]:
        groups, heads = self.mamba_groups, self.mamba_heads
        values, states = heads * self.mamba_head_size, groups * self.mamba_state_size
        convolved = {"value": values, "write": states, "read": states}
        for name, rows in ({"gate": values} | convolved | {"step": heads}).items():
            yield from linear(name, rows, self.hidden_size, group=groups)
        for name, rows in convolved.items():
            yield Slot(f"{name}_conv.weight", (rows, 1, self.mamba_kernel), {"group": groups})
            yield Slot(f"{name}_conv.bias", (rows,), {"group": groups})
        for role in ("step.bias", "log_decay.weight", "skip.weight"):
            yield Slot(role, (heads,), {"group": groups})
        if self.mamba_norm_eps:  # no framework stores this one less one
            yield Slot("output_norm.weight", (values,), {"group": groups})
        yield from linear("output", self.hidden_size, values)


@dataclass(frozen=True, kw_only=True)
class Mamba2(StateSpace):
    name = "mamba"

    norm: Norm

    def slots(self) -> Iterator[Slot]:
        yield from self.norm.slots("norm", self.hidden_size)
        yield from self.state_space()
