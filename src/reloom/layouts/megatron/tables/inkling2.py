"""Inkling 2's blocks, each of which is a layer of a hybrid model."""

from reloom.layouts.megatron.tables import attention, experts
from reloom.layouts.megatron.tables.base import Cut, Table
from reloom.model.blocks.depth_mixing import MixingAttention, MixingExperts
from reloom.model.packing import Rule
from reloom.model.schema import within

_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "r": "distance", "gate": "gate", "sink": "sink"}
_ATTENTION = [
    *(Rule(f"linear_{name}", role, cut=Cut.ROWS) for name, role in _PROJECTIONS.items()),
    Rule("q_clip_scale", "query_scale.weight", cut=Cut.ROWS),
    Rule("r_clip_scale", "distance_scale.weight", cut=Cut.ROWS),
    Rule("rel_proj", "distance_table.weight"),
    *(
        Rule(f"{role[0]}_conv_{name}", f"{role}_{part}.weight", cut=cut)
        for role in ("key", "value")
        for name, part, cut in (
            ("weight", "conv", Cut.ROWS),
            ("static", "kernel", Cut.COLUMNS),
            ("proj", "kernel_change", Cut.ROWS),
        )
    ),
    Rule("linear_proj", "output", cut=Cut.COLUMNS),
    Rule("out_conv_weight", "output_conv.weight"),
]
_MIXER = [
    Rule("attn_res_query", "depth_query.weight"),
    Rule("input_layernorm", "norm"),
    Rule("input_layernorm", "query_input_norm"),
    Rule("k_input_norm", "key_input_norm"),
    Rule("v_input_norm", "value_input_norm"),
    *within("self_attention.", "", _ATTENTION),
]
_FEED = [
    Rule("pre_mlp_layernorm", "moe.norm"),
    Rule("mlp_res_query", "moe.depth_query.weight"),
    Rule("output_res_query", "moe.final_depth_query.weight"),
    Rule("mlp_conv_weight", "moe.output_conv.weight"),
    *experts.RULES,
]

TABLES = (
    Table(
        block=MixingAttention,
        rules=lambda naming: within("", "attention.", _MIXER),
        settings=attention.TABLE.settings,
        cut_by=attention.TABLE.cut_by,
        needs_engine=True,
    ),
    Table(block=MixingExperts, rules=lambda naming: _FEED, settings=experts.TABLE.settings),
)
