"""Falcon-H1's mixer: attention and Mamba-2 side by side, after one norm."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from reloom.model.blocks.attention import Attention
from reloom.model.blocks.base import Slot
from reloom.model.blocks.mamba2 import StateSpace


@dataclass(frozen=True, kw_only=True)
class AttentionAndMamba(Attention, StateSpace):
    # The constants on the paths of the whole model, under the names that Hugging Face and Megatron-Bridge share.
    multipliers: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        Attention.__post_init__(self)
        StateSpace.__post_init__(self)

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        yield from (replace(slot, role=f"mamba.{slot.role}") for slot in self.state_space())
