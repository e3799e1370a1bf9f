"""A decoder's attention to its encoder."""

from reloom.layouts.megatron.tables.base import Cut, Table
from reloom.model.blocks.attention import CrossAttention
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within

_RULES = [
    Rule("linear_q", "query", cut=Cut.ROWS),
    Rule("linear_kv", Pack("key", "value", per="group"), cut=Cut.ROWS),
    Rule("linear_proj", "output", cut=Cut.COLUMNS),
]

TABLE = Table(
    block=CrossAttention,
    rules=lambda naming: [
        Rule("pre_cross_attn_layernorm", "cross_attention.norm"),
        *within("cross_attention.", "cross_attention.", _RULES),
    ],
    needs_engine=True,  # the local attention takes no bias by distance
)
