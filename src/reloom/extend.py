"""What a plug-in needs to declare a family, and to prove it. docs/plugins.md shows how."""

from typing import TYPE_CHECKING

from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.model.blocks.experts import Experts
from reloom.model.config import Derived, Key, Usually
from reloom.model.packing import Pack, Rule

if TYPE_CHECKING:
    from reloom.live.proving import prove

__all__ = ["UNUSED", "Derived", "Experts", "Key", "Pack", "Rule", "Usually", "decoder_family", "prove"]


def __getattr__(name: str) -> object:
    if name != "prove":
        raise AttributeError(f"module 'reloom.extend' has no attribute {name!r}")
    from reloom.live.proving import prove  # which needs torch, as a table must not

    return prove
