"""DeepSeek-V4's names as they were published, as transformers saves them, and as it has them in memory."""

from dataclasses import replace

from reloom.families.live_names import FUSED_EXPERTS
from reloom.model.packing import Pack, Rule
from reloom.model.roles import OUTPUT
from reloom.model.schema import Schema, within
from reloom.model.tower import LAYERS, PREDICTIONS


def _rule(published: str, live: str, role: str | Pack, *saved: str) -> Rule:
    """Its last spelling is the one in memory."""
    return Rule(published, role, also=(*saved, live))


def _within(published: str, live: str, role: str, rules: list[Rule]) -> list[Rule]:
    return [
        replace(rule, also=(*(published + name for name in inner.also[:-1]), live + inner.also[-1]))
        for rule, inner in zip(within(published, role, rules), rules, strict=True)
    ]


_SUMMARY = [
    _rule("wkv", "kv_proj", "key"),
    _rule("wgate", "gate_proj", "gate"),
    _rule("ape", "position_bias", "positions.weight"),
    _rule("norm", "kv_norm", "norm"),
]
_ATTENTION = [
    _rule("wq_a", "q_a_proj", "query_down"),
    _rule("q_norm", "q_a_norm", "query_latent_norm"),
    _rule("wq_b", "q_b_proj", "query_up"),
    _rule("wkv", "kv_proj", "key"),
    _rule("kv_norm", "kv_norm", "key_norm", "norm"),
    _rule("attn_sink", "sinks", "sinks.weight"),
    _rule("wo_a", "o_a_proj", "output_down"),
    _rule("wo_b", "o_b_proj", "output"),
    *_within("compressor.", "compressor.", "summary.", _SUMMARY),
    *_within("indexer.compressor.", "compressor.indexer.", "index_summary.", _SUMMARY),
    _rule("indexer.wq_b", "compressor.indexer.q_b_proj", "index_query"),
    _rule(
        "indexer.weights_proj",
        "compressor.indexer.scorer.weights_proj",
        "index_mix",
        "indexer.scorer.weights_proj",
    ),
]
_MLP = [_rule("w1", "gate_proj", "gate"), _rule("w3", "up_proj", "up"), _rule("w2", "down_proj", "down")]
_EXPERTS = [
    _rule("gate", "gate", "router"),
    _rule("gate.bias", "gate.e_score_correction_bias", "selection.bias"),
    _rule("gate.tid2eid", "gate.tid2eid", "table.weight"),
    *_within("experts.{}.", "experts.{}.", "experts.{}.", _MLP),
    *_within("shared_experts.", "shared_experts.", "shared.", _MLP),
]
_MIX = [_rule("fn", "fn", "mix.weight"), _rule("base", "base", "mix.bias")]
_CONNECTION = [
    *_MIX,
    _rule("scale", "scale", Pack("read_scale.weight", "write_scale.weight", "carry_scale.weight")),
]
_JOIN = [*_MIX, _rule("scale", "scale", "scale.weight")]
_LAYER = [
    _rule("attn_norm", "input_layernorm", "attention.norm"),
    *_within("attn.", "self_attn.", "attention.", _ATTENTION),
    *_within("hc_attn_", "attn_hc.", "attention.streams.", _CONNECTION),
    _rule("ffn_norm", "post_attention_layernorm", "moe.norm"),
    *_within("ffn.", "mlp.", "moe.", _EXPERTS),
    *_within("hc_ffn_", "ffn_hc.", "moe.streams.", _CONNECTION),
]
_BODY = [
    _rule("embed", "embed_tokens", "embedding.words"),
    *_within("layers.{}.", "layers.{}.", LAYERS, _LAYER),
    *_within("hc_head_", "hc_head.hc_", "join.", _JOIN),
    _rule("norm", "norm", "final_norm"),
]
_PREDICTION = [
    Rule("enorm", "embedding_norm"),
    Rule("hnorm", "hidden_norm"),
    Rule("e_proj", "embedding_projection"),
    Rule("h_proj", "projection"),
    *within("hc_head_", "join.", _JOIN),
    Rule("norm", "final_norm"),
]

SCHEMA = Schema(
    *(
        replace(
            rule,
            also=tuple(f"{prefix}{name}" for prefix in ("", "model.") for name in (rule.name, *rule.also)),
        )
        for rule in _BODY
    ),
    Rule("head.weight", OUTPUT, also=("lm_head.weight",)),
    *within("mtp.{}.", PREDICTIONS, [*_LAYER, *within("", "prediction.", _PREDICTION)]),
)
LIVE = [
    *(Rule(f"model.{rule.also[-1]}", rule.role) for rule in _BODY),
    Rule("lm_head.weight", OUTPUT),
    *within("model.layers.{}.", LAYERS, FUSED_EXPERTS),
]
