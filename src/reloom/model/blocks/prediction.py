"""What makes an ordinary layer one of multi-token prediction."""

from collections.abc import Iterator
from dataclasses import dataclass

from reloom.model.blocks.base import Slot, linear
from reloom.model.blocks.streams import Streams
from reloom.model.blocks.values import Norm


@dataclass(frozen=True, kw_only=True)
class Prediction(Streams):
    """It joins the next token's embedding to the hidden state before the layer, and norms the result after it."""

    name = "prediction"

    norm: Norm

    def slots(self) -> Iterator[Slot]:
        yield from self.norm.slots("embedding_norm", self.hidden_size)
        yield from self.norm.slots("hidden_norm", self.hidden_size)
        if self.streams:  # the embedding is added to each stream, so it is projected apart
            yield from linear("embedding_projection", self.hidden_size, self.hidden_size)
            yield from self.join()
        yield from linear("projection", self.hidden_size, self.hidden_size * (1 if self.streams else 2))
        yield from self.norm.slots("final_norm", self.hidden_size)
