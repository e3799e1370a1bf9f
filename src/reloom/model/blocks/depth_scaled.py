"""Beam's attention, which also stands for the way in which its layers add to the residual."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.attention import Attention
from reloom.model.blocks.base import Slot


@dataclass(frozen=True, kw_only=True)
class DepthScaledAttention(Attention):
    """Each head's gate has a bias, and queries that are not rotated grow with their position.

    In its layer, both blocks join the residual with a weight that falls with the depth.
    """

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield Slot("head_gate.bias", (self.heads,), {"head": self.heads})
