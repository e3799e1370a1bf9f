"""Tells what kind of live model was given, and opens it as a source."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import nn

from reloom.errors import ReloomError
from reloom.live.megatron.chunks import MegatronPart, is_megatron
from reloom.live.placeholders import Holdings, Live, placeholders
from reloom.live.transformers_part import TransformersPart, transformers_model_in
from reloom.model.model import Model
from reloom.opening.checkpoints import Opening


def live_part(thing: object) -> Live:
    if is_megatron(thing):
        return MegatronPart(thing)
    if isinstance(thing, nn.Module) and transformers_model_in(thing):
        return TransformersPart(thing)
    raise ReloomError(
        f"Of live models, reloom reads Megatron-Core's and transformers', and not a {type(thing).__name__}."
    )


def open_live(
    live: Live, holdings: Sequence[Holdings], near: Mapping[str, Sequence[int]], opening: Opening
) -> Model:
    """Where ranks hold the same, the model's tensors refer to the ranks that are `near`."""
    read = partial(live.model, placeholders(holdings, near), [holding.notes for holding in holdings])
    return opening.in_memory(type(live.module).__name__, read)
