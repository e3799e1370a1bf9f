"""What the Llama-like families share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from reloom.errors import ReloomError
from reloom.families.family import Family
from reloom.model.architecture import Architecture
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.rope import with_flat_rope
from reloom.model.schema import Rule, Schema, within

MLP = [Rule("gate_proj", "gate"), Rule("up_proj", "up"), Rule("down_proj", "down")]

_LAYER = [
    Rule("input_layernorm", "attention.norm"),
    Rule("self_attn.q_proj", "attention.query"),
    Rule("self_attn.k_proj", "attention.key"),
    Rule("self_attn.v_proj", "attention.value"),
    Rule("self_attn.q_norm", "attention.query_norm"),
    Rule("self_attn.k_norm", "attention.key_norm"),
    Rule("self_attn.o_proj", "attention.output"),
    Rule("post_attention_layernorm", "mlp.norm"),
    *within("mlp.", "mlp.", MLP),
    Rule("post_attention_layernorm", "moe.norm"),
    Rule("mlp.gate", "moe.router"),
    *within("mlp.experts.{}.", "moe.experts.{}.", MLP),
]


def decoder_family(
    model_type: str,
    class_stem: str,
    settings: Sequence[Setting] = (),
    layer: Sequence[Rule] = (),
    defaults: Mapping[str, Any] = {},
    copies: Mapping[str, str] = {},
    rope_types: Sequence[str] | None = None,
    **fixed: Any,
) -> Family:
    """Llama, but for more `settings`, other `defaults` of the shared keys, and overriding `layer` rules."""
    return Family(
        model_type=model_type,
        prefix="model.",
        classes={
            f"{class_stem}ForCausalLM": {"lm_head"},
            f"{class_stem}Model": set(),
            f"{class_stem}ForSequenceClassification": {"sequence_head"},
        },
        fixed={"kind": "decoder", "norm": "rms", "gated": True, "positions": "rotary", **fixed},
        settings=[
            *_shared_settings(defaults, is_latent=any("kv_lora_rank" in entry.keys for entry in settings)),
            Derived(
                ("rope_scaling", "rope_parameters"),
                partial(_read_rope_scaling, rope_types),
                _write_rope_scaling,
            ),
            *settings,
        ],
        schema=Schema(
            Rule("model.embed_tokens", "embedding.words"),
            *within("model.layers.{}.", "layers.{}.", [*_LAYER, *layer]),
            Rule("model.norm", "final_norm"),
            Rule("lm_head", "lm_head.output"),
            Rule("score", "sequence_head"),
        ),
        stale=["*rotary_emb.inv_freq"],
        copies=copies,
    )


def _shared_settings(defaults: Mapping[str, Any], is_latent: bool) -> list[Setting]:
    def key(name: str, field: str, default: Any = None, null: Any = None) -> Key:
        return Key(name, field, default=defaults.get(name, default), null=null)

    def heads(fields: Fields) -> Any:
        return fields["heads"]

    head_size = key("head_dim", "head_size", lambda fields: fields["hidden_size"] // fields["heads"])
    return [
        key("vocab_size", "vocab_size"),
        key("hidden_size", "hidden_size"),
        key("intermediate_size", "ffn_size"),
        key("num_hidden_layers", "layers"),
        key("num_attention_heads", "heads"),
        key("num_key_value_heads", "kv_heads", heads, null=heads),
        *([] if is_latent else [head_size]),
        key("hidden_act", "activation", "silu"),
        key("rms_norm_eps", "norm_eps", 1e-6),
        key("max_position_embeddings", "max_positions", 32768),
        key("tie_word_embeddings", "tied", False),
        key("rope_theta", "rope_theta", 10000.0),
    ]


def _read_rope_scaling(allowed: Sequence[str] | None, config: Config, fields: Fields) -> Fields:
    flat = with_flat_rope(config)
    scaling = flat.get("rope_scaling") or flat.get("rope_parameters")
    if not scaling:
        return {}
    if not isinstance(scaling, dict) or not isinstance(scaling.get("rope_type"), str):
        raise ReloomError("The setting rope_scaling must be one mapping with a rope_type.")
    if allowed and scaling["rope_type"] not in allowed:
        raise ReloomError(f"transformers has no rope_scaling of type {scaling['rope_type']} for this family.")
    if scaling["rope_type"] in ("llama3", "yarn"):
        key = "original_max_position_embeddings"
        scaling[key] = setting(config, key, int, setting(scaling, key, int, fields["max_positions"]))
        scaling["factor"] = setting(scaling, "factor", float, fields["max_positions"] / (scaling[key] or 1))
    for key in ("factor", "mscale", "mscale_all_dim", "attention_factor", "beta_fast", "beta_slow"):
        setting(scaling, key, float, None if (key, scaling["rope_type"]) == ("factor", "linear") else 1.0)
    return {"rope_scaling": scaling}


def _write_rope_scaling(arch: Architecture) -> dict[str, Any]:
    return {"rope_scaling": arch.rope_scaling and dict(arch.rope_scaling)}


def window_on(layers: Callable[[int], Sequence[int]], window: int, fields: Fields) -> Fields:
    sliding = tuple(layers(fields["layers"])) if window else ()
    return {"window": window if sliding else 0, "window_layers": sliding}


def window_on_every_layer(default: int = 0) -> Setting:
    def read(config: Config, fields: Fields) -> Fields:
        return window_on(
            range, setting({"sliding_window": default, **config}, "sliding_window", int, 0), fields
        )

    return Derived(("sliding_window",), read, lambda arch: {"sliding_window": arch.window or None})
