"""Gemma 4's attention, which norms its values, and may take them or its keys from elsewhere."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reloom.model.blocks.attention import Attention
from reloom.model.blocks.base import Slot


@dataclass(frozen=True, kw_only=True)
class SharingAttention(Attention):
    value_norm_eps: float  # that norm has no weight
    values_are_keys: bool = False  # before those are normed and rotated
    keys_borrowed: bool = False  # with the values, from the last layer that has its own and the same window

    def slots(self) -> Iterator[Slot]:
        unused = ("key", "value") if self.keys_borrowed else ("value",) if self.values_are_keys else ()
        return (replace(slot, unused=slot.role.startswith(unused)) for slot in super().slots())
