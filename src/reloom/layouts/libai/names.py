"""LiBai's tensor names."""

from reloom.model.packing import Pack, Rule
from reloom.model.schema import Schema, within

T5_PREFIX = "t5_model."  # of projects/T5's pre-training class
MT5_PREFIX = "mt5_model."  # of projects/MT5's

_LAYER = [
    Rule("input_layernorm", "attention.norm"),
    Rule(
        "self_attention.query_key_value",
        Pack("attention.query", "attention.key", "attention.value", per="group"),
    ),
    Rule("self_attention.dense", "attention.output"),
    Rule("mlp.dense_h_to_4h", "mlp.up"),
    Rule("mlp.dense_4h_to_h", "mlp.down"),
    Rule("mlp.wi_0", "mlp.gate"),
    Rule("mlp.wi_1", "mlp.up", if_gated=True),
    Rule("mlp.wo", "mlp.down", if_gated=True),
]
_STACK = [
    Rule("layers.0.self_attention.relative_attention_bias", "relative_positions"),
    *within("layers.{}.", "layers.{}.", _LAYER),
    Rule("final_layernorm", "final_norm"),
]
_DECODER_LAYER = [
    Rule("post_attention_layernorm", "cross_attention.norm"),
    Rule("cross_attention.query", "cross_attention.query"),
    Rule("cross_attention.key_value", Pack("cross_attention.key", "cross_attention.value", per="group")),
    Rule("cross_attention.dense", "cross_attention.output"),
    Rule("post_cross_attention_layernorm", "mlp.norm"),
]

_MODEL = [
    Rule("embedding.word_embeddings", "embedding.words"),
    *within("encoder.", "", _STACK),
    Rule("encoder.layers.{}.post_attention_layernorm", "layers.{}.mlp.norm"),
    *within("decoder.", "decoder.", _STACK),
    *within("decoder.layers.{}.", "decoder.layers.{}.", _DECODER_LAYER),
    Rule("lm_head", "lm_head.output"),
]


def schema(prefix: str) -> Schema:
    return Schema(*within(prefix, "", _MODEL))
