"""DeepSeek-V4's blocks. Each is a layer of a hybrid model, inside the module that connects it to the streams."""

from reloom.layouts.megatron.tables import attention, experts
from reloom.layouts.megatron.tables.base import Cut, Table
from reloom.model.blocks.compressed_attention import CompressedAttention
from reloom.model.blocks.streams import StreamExperts
from reloom.model.packing import Rule
from reloom.model.schema import within

JOIN = [
    Rule("hc_head_fn", "join.mix.weight"),
    Rule("hc_head_base", "join.mix.bias"),
    Rule("hc_head_scale", "join.scale.weight"),
]
PREDICTION = [
    Rule("e_proj", "embedding_projection", cut=Cut.ROWS),
    Rule("h_proj", "projection", cut=Cut.ROWS),
    *JOIN,
]
CONNECTION = [
    Rule("mapping_proj.weight", "mix.weight"),
    Rule("bias", "mix.bias"),
    Rule("alpha_pre", "read_scale.weight"),
    Rule("alpha_post", "write_scale.weight"),
    Rule("alpha_res", "carry_scale.weight"),
]
_SUMMARY = [
    Rule("linear_wkv", "key", cut=Cut.WHOLE),
    Rule("linear_wgate", "gate", cut=Cut.WHOLE),
    Rule("ape", "positions.weight"),
    Rule("norm", "norm"),
]
_CORE = [
    Rule("attn_sink", "sinks.weight"),
    *within("compressor.", "summary.", _SUMMARY),
    *within("indexer.compressor.", "index_summary.", _SUMMARY),
    Rule("indexer.linear_wq_b", "index_query", cut=Cut.WHOLE),
    Rule("indexer.linear_weights_proj", "index_mix", cut=Cut.WHOLE),
]
_ATTENTION = [
    Rule("linear_q_down_proj", "query_down", cut=Cut.WHOLE),
    Rule("q_layernorm", "query_latent_norm"),
    Rule("linear_q_up_proj", "query_up", cut=Cut.ROWS),
    Rule("linear_kv_proj", "key", cut=Cut.WHOLE),
    Rule("kv_layernorm", "key_norm"),
    Rule("linear_o_group_proj", "output_down.weight", also=("linear_o_group_proj.weight",)),
    Rule("linear_proj", "output", cut=Cut.COLUMNS),
    *within("core_attention.", "", _CORE),
]
_MIXER = [
    Rule("inner_layer.input_layernorm", "norm"),
    *within("inner_layer.self_attention.", "", _ATTENTION),
    *within("hyper_connection.", "streams.", CONNECTION),
]
_INNER_FEED = [
    Rule("pre_mlp_layernorm", "moe.norm"),
    Rule("mlp.router.tid2eid", "moe.table.weight"),
    *experts.RULES,
]
_FEED = [*within("inner_layer.", "", _INNER_FEED), *within("hyper_connection.", "moe.streams.", CONNECTION)]

TABLES = (
    Table(
        block=CompressedAttention,
        rules=lambda naming: within("", "attention.", _MIXER),
        settings=attention.TABLE.settings,
        needs_engine=True,
    ),
    Table(block=StreamExperts, rules=lambda naming: _FEED, settings=experts.TABLE.settings),
)
