"""A vision tower and what joins it to the text, as one block whose tensors keep transformers' names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from reloom.model.blocks.base import Block, Slot
from reloom.model.vision import TOWERS


@dataclass(frozen=True, kw_only=True)
class Opaque(Block):
    vision: str  # which of TOWERS it is
    # Both are in Hugging Face's keys, and have each of the tower's.
    vision_config: Mapping[str, Any] | None = None
    vision_links: Mapping[str, Any] | None = None
    position_sections: tuple[int, ...] = ()  # of the text's rotary frequencies: for time, height and width
    vision_both_ways: bool = False  # In the layers with a window, an image's tokens all see each other.
    vision_filler: int = 0  # This token stands for an image's or a sound's in the inputs of each layer.

    def slots(self) -> Iterator[Slot]:
        sizes = {**(self.vision_config or {}), **(self.vision_links or {}), "text_size": self.hidden_size}
        return TOWERS[self.vision].slots(sizes)
