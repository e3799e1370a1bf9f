"""What the Llama-like families share."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from reloom.errors import ReloomError
from reloom.families.live_names import FUSED_EXPERTS
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.config import Config, Derived, Fields, Key, Setting, only_written, setting
from reloom.model.family import DENSE, Family
from reloom.model.packing import Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS, PREDICTIONS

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
    parameter_order: str = "",
    quantised: Mapping[str, Sequence[str]] = {"fp8": ()},
    **fixed: Any,
) -> Family:
    """Gives llama, but for what is given.

    `settings` are more rows, and `defaults` other defaults of the shared keys, or UNUSED. `layer` and `outside` are
    overriding rules, within a layer and not. `live` rules override again in a model in memory. `predictions` goes
    before the names of a prediction layer, if those are not numbered on from the other layers. `centred` has globs
    of the roles of the zero-centred norms. `fixed` settings have no key.
    """

    def in_layers(rules: Sequence[Rule]) -> list[Rule]:
        return within("model.layers.{}.", LAYERS, rules) + within(
            predictions, PREDICTIONS, rules if predictions else ()
        )

    is_latent = issubclass(fixed.get("mixer", object), LatentAttention)
    read_rope = partial(read_rope_scaling, rope_types, defaults.get("rope_scaling"))
    rope = Derived(("rope_scaling", "rope_parameters"), read_rope, _write_rope_scaling)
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
            *([] if defaults.get("rope_scaling") is UNUSED else [rope]),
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
        parameter_order=parameter_order,
        quantised=quantised,
    )


def restated(key: str, value: Callable[[Structure], Any]) -> Setting:
    """Serving engines read this key, where transformers reads another or none. It is written to agree."""
    return only_written(lambda structure: {key: value(structure)})


def stored_under(prefix: str, family: Family) -> Family:
    """This is for a family whose checkpoints have another prefix than `model.`, which its models have in memory."""
    return replace(
        family,
        classes={name: parts for name, parts in family.classes.items() if "lm_head" in parts},
        schema=family.schema.renamed(lambda name: re.sub(r"^model\.", prefix, name)),
        live_rules=family.live_schema.rules,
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


def read_rope_scaling(
    allowed: Sequence[str] | None, default: Config | None, config: Config, fields: Fields
) -> Fields:
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if not scaling and default and "rope_scaling" not in config:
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


def position_sections(default: tuple[int, ...] = (), interleaved: bool = True) -> Setting:
    """Says how the rotation's frequencies are shared out between an image's time, height and width."""

    def read(config: Config, fields: Fields) -> Fields:
        sections = config.get("mrope_section") or default
        if not isinstance(sections, list | tuple) or not all(type(size) is int for size in sections):
            raise ReloomError("The setting mrope_section must be a list of whole numbers.")
        return {"position_sections": tuple(sections)}

    def write(structure: Structure) -> dict[str, Any]:
        if not (sections := structure.settings.get("position_sections")):
            return {}
        scaling = {**(structure["rope_scaling"] or {"rope_type": "default"}), "mrope_section": list(sections)}
        return {"rope_scaling": scaling | ({"mrope_interleaved": True} if interleaved else {})}

    return Derived(("mrope_section", "mrope_interleaved"), read, write)
