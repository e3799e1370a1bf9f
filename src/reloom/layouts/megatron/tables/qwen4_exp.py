"""Qwen4-Exp's blocks: those of Qwen3.5, with the streams' gates in the place of their norms."""

from collections.abc import Sequence
from dataclasses import replace

from reloom.families.tables.gated_streams import INDEX, NGRAMS, STREAMS, WHOLE_TABLE
from reloom.layouts.megatron.tables import attention, delta_net, experts
from reloom.layouts.megatron.tables.base import Cut, Table
from reloom.model.blocks.base import Block
from reloom.model.blocks.gated_streams import GatedStreamAttention, GatedStreamDeltaNet, GatedStreamExperts
from reloom.model.packing import Rule
from reloom.model.schema import within

JOIN = within("decoder.final_norm.", "gated_join.", STREAMS)

_INDEX = within("self_attention.", "attention.", [replace(INDEX[0], cut=Cut.WHOLE), *INDEX[1:]])
_NGRAMS = within("per_layer_embedding.", "delta.ngrams.", [*NGRAMS, replace(WHOLE_TABLE, cut=Cut.ROWS)])


def _connected(plain: Table, block: type[Block], module: str, more: Sequence[Rule] = ()) -> Table:
    own = [*within(f"{module}_hyper_connection.", f"{block.name}.streams.", STREAMS), *more]
    return replace(plain, block=block, rules=lambda naming: [*plain.rules(naming), *own], layers=None)


TABLES = (
    replace(
        _connected(attention.TABLE, GatedStreamAttention, "self_attention", _INDEX),
        core="core_attention.dense_core_attention",
    ),
    _connected(delta_net.TABLE, GatedStreamDeltaNet, "self_attention", _NGRAMS),
    _connected(experts.TABLE, GatedStreamExperts, "mlp"),
)
