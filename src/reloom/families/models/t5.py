"""T5 and mT5."""

from typing import Any

from reloom.errors import ReloomError
from reloom.model.config import Config, Derived, Fields, Key, Setting, Usually, setting
from reloom.model.family import DENSE, Family
from reloom.model.packing import Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure

_ATTENTION = [Rule("q", "query"), Rule("k", "key"), Rule("v", "value"), Rule("o", "output")]
_SELF_ATTENTION = [Rule("layer_norm", "norm"), *within("SelfAttention.", "", _ATTENTION)]
_CROSS_ATTENTION = [Rule("layer_norm", "norm"), *within("EncDecAttention.", "", _ATTENTION)]
_MLP = [
    Rule("layer_norm", "norm"),
    Rule("DenseReluDense.wi", "up"),
    Rule("DenseReluDense.wi_0", "gate"),
    Rule("DenseReluDense.wi_1", "up", if_gated=True),
    Rule("DenseReluDense.wo", "down"),
]
_STACK = [
    Rule("block.0.layer.0.SelfAttention.relative_attention_bias", "relative_positions"),
    *within("block.{}.layer.0.", "layers.{}.attention.", _SELF_ATTENTION),
    Rule("final_layer_norm", "final_norm"),
]

_SCHEMA = Schema(
    Rule("shared", "embedding.words", also=("encoder.embed_tokens", "decoder.embed_tokens")),
    *within("encoder.", "", _STACK),
    *within("encoder.block.{}.layer.1.", "layers.{}.mlp.", _MLP),
    *within("decoder.", "decoder.", _STACK),
    *within("decoder.block.{}.layer.1.", "decoder.layers.{}.cross_attention.", _CROSS_ATTENTION),
    *within("decoder.block.{}.layer.2.", "decoder.layers.{}.mlp.", _MLP),
    Rule("lm_head", "lm_head.output"),
)


def _mlp_setting(default: str) -> Setting:
    def read(config: Config, fields: Fields) -> Fields:
        stated = setting(config, "feed_forward_proj", str, default)
        activation = "gelu_new" if stated == "gated-gelu" else stated.removeprefix("gated-")
        if "-" in activation:
            raise ReloomError(f"The setting feed_forward_proj must be NAME or gated-NAME, not {stated!r}.")
        # transformers derives these two keys, but lets a config override them.
        gated = setting(config, "is_gated_act", bool, stated.startswith("gated-"))
        return {"gated": gated} | Key("dense_act_fn", "activation", default=activation).read(config, fields)

    def write(structure: Structure) -> dict[str, Any]:
        if not structure["gated"] or structure["activation"] not in ("gelu", "gelu_new"):
            return {"feed_forward_proj": "gated-" * structure["gated"] + structure["activation"]}
        return {"feed_forward_proj": "gated-gelu"} | (
            {"dense_act_fn": "gelu"} if structure["activation"] == "gelu" else {}
        )

    return Derived(("feed_forward_proj", "dense_act_fn", "is_gated_act"), read, write)


def _head_setting(can_scale: bool) -> Setting:
    def read(config: Config, fields: Fields) -> Fields:
        tied = setting(config, "tie_word_embeddings", bool, True)
        return {
            "tied": tied,
            "scaled_logits": can_scale and setting(config, "scale_decoder_outputs", bool, tied),
        }

    def write(structure: Structure) -> dict[str, Any]:
        # transformers 4 scales exactly when it ties, so a head that is tied but unscaled is stored as a copy.
        keys = {"tie_word_embeddings": structure.tied and structure["scaled_logits"]}
        return keys | ({"scale_decoder_outputs": structure["scaled_logits"]} if can_scale else {})

    return Derived(("tie_word_embeddings", "scale_decoder_outputs"), read, write)


def _t5_family(model_type: str, stem: str, former_class: str, *settings: Setting) -> Family:
    return Family(
        model_type=model_type,
        prefix="",
        classes={f"{stem}ForConditionalGeneration": {"lm_head"}, f"{stem}Model": set()},
        former_classes={former_class: f"{stem}ForConditionalGeneration"},
        fixed={
            "kind": "encoder-decoder",
            "norm": "rms",
            "positions": "relative",
            "scaled_attention": False,
            **DENSE,
        },
        settings=[
            Key("vocab_size", "vocab_size"),
            Key("d_model", "hidden_size", also="hidden_size"),
            Key("d_kv", "head_size", default=64, also="head_dim"),
            Key("d_ff", "ffn_size"),
            Key("num_layers", "layers", also="num_hidden_layers"),
            Key("num_decoder_layers", "decoder_layers", default=lambda fields: fields["layers"]),
            Key("num_heads", "heads", "kv_heads", also="num_attention_heads"),
            Key("relative_attention_num_buckets", "relative_buckets", default=32),
            Key("relative_attention_max_distance", "relative_distance", default=128),
            Key("layer_norm_epsilon", "norm_eps", default=1e-6),
            Usually("is_encoder_decoder", True),
            Usually("is_decoder", False),
            *settings,
        ],
        schema=_SCHEMA,
        stale=["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"],
    )


T5 = _t5_family("t5", "T5", "T5WithLMHeadModel", _mlp_setting("relu"), _head_setting(can_scale=True))
MT5 = _t5_family(
    "mt5", "MT5", "T5ForConditionalGeneration", _mlp_setting("gated-gelu"), _head_setting(can_scale=False)
)
