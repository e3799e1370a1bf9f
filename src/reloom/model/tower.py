"""A stack of layers, each a tuple of blocks, with the blocks at its two ends."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from reloom.model.blocks.base import Block
from reloom.model.blocks.prediction import Prediction

Layer: TypeAlias = tuple[Block, ...]

LAYERS = "layers.{}."
# Tables may name a prediction layer's roles with this too. They are then numbered from 0.
PREDICTIONS = "predictions.{}."


class Site(NamedTuple):
    """Where a block is."""

    block: Block
    prefix: str  # of its roles; `{}` stands for `layer`
    layer: int | None = None
    prediction: int | None = None  # which prediction layer `layer` is


@dataclass(frozen=True, kw_only=True)
class Tower:
    prefix: str = ""  # of its roles
    start: tuple[Block, ...] = ()
    layers: tuple[Layer, ...] = ()
    predictions: tuple[Layer, ...] = ()  # multi-token prediction; numbered after `layers`
    end: tuple[Block, ...] = ()
    heads: tuple[Block, ...] = ()

    def body(self) -> Iterator[Site]:
        yield from (self._site(block) for block in self.start)
        for number, layer in enumerate(self.layers + self.predictions):
            yield from (self._site(block, number) for block in layer if not isinstance(block, Prediction))
        yield from (self._site(block) for block in self.end)

    def outputs(self) -> Iterator[Site]:
        for number, layer in enumerate(self.predictions, len(self.layers)):
            yield from (self._site(block, number) for block in layer if isinstance(block, Prediction))
        yield from (self._site(block) for block in self.heads)

    def _site(self, block: Block, layer: int | None = None) -> Site:
        name = f"{block.name}." if block.name else ""
        if layer is None:
            return Site(block, self.prefix + name)
        depth = layer - len(self.layers)
        return Site(block, self.prefix + LAYERS + name, layer, depth if depth >= 0 else None)
