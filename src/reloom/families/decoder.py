"""What the Llama-like families share."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import Any

from reloom.errors import ReloomError
from reloom.families.family import DENSE, Family
from reloom.families.live_names import FUSED_EXPERTS
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.rope import with_flat_rope
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS, PREDICTIONS

SLIDING, FULL = "sliding_attention", "full_attention"
UNUSED = object()  # as a key's default: the family ignores that key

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
    *,
    live: Sequence[Rule] = FUSED_EXPERTS,
    outside: Sequence[Rule] = (),
    predictions: str = "",
    copies: Mapping[str, str] = {},
    centred: Sequence[str] = (),
    rope_types: Sequence[str] | None = None,
    **fixed: Any,
) -> Family:
    """Llama, but for what is given.

    `settings` are more rows, and `defaults` other defaults of the shared keys, or UNUSED. `layer` and `outside` are
    overriding rules, within a layer and not. `live` rules override again in a model in memory. `predictions` goes
    before the names of a prediction layer, if those are not numbered on from the other layers. `centred` has globs
    of the roles of the zero-centred norms. `fixed` settings have no key.
    """

    def in_layers(rules: Sequence[Rule]) -> list[Rule]:
        return within("model.layers.{}.", LAYERS, rules) + within(
            predictions, PREDICTIONS, rules if predictions else ()
        )

    is_latent = fixed.get("mixer") is LatentAttention
    read_rope = partial(_read_rope_scaling, rope_types, defaults.get("rope_scaling"))
    return Family(
        model_type=model_type,
        prefix="model.",
        classes={
            f"{class_stem}ForCausalLM": {"lm_head"},
            f"{class_stem}Model": set(),
            f"{class_stem}ForSequenceClassification": {"sequence_head"},
        },
        fixed={"kind": "decoder", "norm": "rms", "gated": True, "positions": "rotary", **DENSE, **fixed},
        settings=[
            *_shared_settings({"head_dim": UNUSED, **defaults} if is_latent else defaults),
            Derived(("rope_scaling", "rope_parameters"), read_rope, _write_rope_scaling),
            *settings,
        ],
        schema=Schema(
            Rule("model.embed_tokens", "embedding.words"),
            *in_layers([*_LAYER, *layer]),
            Rule("model.norm", "final_norm"),
            Rule("lm_head", "lm_head.output"),
            Rule("score", "sequence_head"),
            *outside,
        ),
        live_rules=in_layers(live),
        stale=["*rotary_emb.inv_freq"],
        copies=copies,
        centred=centred,
    )


def _shared_settings(defaults: Mapping[str, Any]) -> list[Setting]:
    def key(name: str, field: str, default: Any = None, null: Any = None) -> Key:
        return Key(name, field, default=defaults.get(name, default), null=null)

    def heads(fields: Fields) -> Any:
        return fields["heads"]

    rows = [
        key("vocab_size", "vocab_size"),
        key("hidden_size", "hidden_size"),
        key("intermediate_size", "ffn_size"),
        key("num_hidden_layers", "layers"),
        key("num_attention_heads", "heads"),
        key("num_key_value_heads", "kv_heads", heads, null=heads),
        key("head_dim", "head_size", lambda fields: fields["hidden_size"] // fields["heads"]),
        key("hidden_act", "activation", "silu"),
        key("rms_norm_eps", "norm_eps", 1e-6),
        key("max_position_embeddings", "max_positions", 32768),
        key("tie_word_embeddings", "tied", False),
        key("rope_theta", "rope_theta", 10000.0),
    ]
    return [row for row in rows if row.default is not UNUSED]


def _read_rope_scaling(
    allowed: Sequence[str] | None, default: Config | None, config: Config, fields: Fields
) -> Fields:
    flat = with_flat_rope(config)
    scaling = flat.get("rope_scaling") or flat.get("rope_parameters")
    if not scaling and default and "rope_scaling" not in flat:
        scaling = dict(default)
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


def _write_rope_scaling(structure: Structure) -> dict[str, Any]:
    return {"rope_scaling": structure["rope_scaling"] and dict(structure["rope_scaling"])}


def layer_types(
    config: Config, fields: Fields, allowed: Sequence[str], usual: Callable[[int], str]
) -> list[str]:
    """The kind of each layer: as `layer_types` lists them, or else the `usual` one for its number."""
    types, layers = config.get("layer_types"), fields["layers"]
    if types is None:
        return [usual(layer) for layer in range(layers)]
    if not isinstance(types, list) or len(types) != layers or any(kind not in allowed for kind in types):
        raise ReloomError(f"The setting layer_types must list {' or '.join(allowed)} for {layers} layers.")
    return types


def window_on(types: Sequence[str], window: int) -> Fields:
    return {"window": per_layer(window if kind == SLIDING else 0 for kind in types)}


def window_on_every_layer(default: int = 0) -> Setting:
    def read(config: Config, fields: Fields) -> Fields:
        return {"window": setting({"sliding_window": default, **config}, "sliding_window", int, 0)}

    return Derived(
        ("sliding_window",), read, lambda structure: {"sliding_window": max(structure.each("window")) or None}
    )


def window_by_layer_types(default: int, usual: Callable[[int], str]) -> Setting:
    def read(config: Config, fields: Fields) -> Fields:
        window = setting({"sliding_window": default, **config}, "sliding_window", int, 0)
        return window_on(layer_types(config, fields, (FULL, SLIDING), usual), window)

    def write(structure: Structure) -> dict[str, Any]:
        windows = structure.each("window")
        return {
            "sliding_window": max(windows) or default,
            "layer_types": [SLIDING if each else FULL for each in windows],
        }

    return Derived(("sliding_window", "layer_types"), read, write)


def dense_on(layers: Container[int], fields: Fields) -> Fields:
    """And experts on the others."""
    return {"feed": per_layer(Mlp if layer in layers else Experts for layer in range(fields["layers"]))}


def dense_layers_of(structure: Structure) -> list[int]:
    return [layer for layer, feed in enumerate(structure.each("feed")) if feed is not Experts]


def _write_experts_size(structure: Structure) -> dict[str, Any]:
    return {"intermediate_size": structure["expert_size"]}


# For a family that has no dense layers, and so no other use for the key.
EXPERTS_OF_INTERMEDIATE_SIZE = Derived(
    ("intermediate_size",), lambda config, fields: {"expert_size": fields["ffn_size"]}, _write_experts_size
)
