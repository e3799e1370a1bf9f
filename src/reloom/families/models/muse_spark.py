"""Muse Spark, with its vision and audio towers."""

from dataclasses import replace
from typing import Any

from reloom.errors import Unmapped
from reloom.families.live_names import FUSED_EXPERTS
from reloom.families.tables import latent
from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.families.tables.vision import with_vision
from reloom.families.tables.windows import FULL, SLIDING, window_by_layer_types
from reloom.model.blocks.gated_residual import GatedResidualAttention, GatedResidualExperts
from reloom.model.config import Config, Derived, Fields, Key, Usually, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.structure import Structure
from reloom.model.vision_settings import section

_THETAS, _FEEDS, _WINDOW = "layer_rope_theta", "mlp_layer_types", 2048


def _read_rope(config: Config, fields: Fields) -> Fields:
    """For this family, transformers ignores a rope_theta that stands outside rope_parameters."""
    rope = section(config, "rope_parameters") or {"rope_theta": 5e5}
    if config.get("rope_scaling") or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise Unmapped("reloom maps its rope_parameters only unstretched.")
    return {"rope_theta": setting(rope, "rope_theta", float)}


def _write_rope(structure: Structure) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": structure["rope_theta"]}}


def _read_layers(config: Config, fields: Fields) -> Fields:
    """Every fourth layer, counted from the last, usually has neither a window nor positions."""
    layers, theta = fields["layers"], fields["rope_theta"]
    is_local = [(layers - 1 - layer) % 4 > 0 for layer in range(layers)]
    thetas = config.get(_THETAS) or [theta * local for local in is_local]
    if not isinstance(thetas, list) or len(thetas) != layers or any(own not in (0, theta) for own in thetas):
        raise Unmapped(f"reloom maps {_THETAS} only with 0 or the rope_theta for each of {layers} layers.")
    if config.get(_FEEDS) not in (None, ["sparse"] * layers):
        raise Unmapped(f"reloom maps {_FEEDS} only with experts in every layer.")
    windows = window_by_layer_types(_WINDOW, lambda layer: SLIDING if is_local[layer] else FULL)
    return windows.read(config, fields) | {"rotated": per_layer(map(bool, thetas))}


def _write_layers(structure: Structure) -> dict[str, Any]:
    return window_by_layer_types(_WINDOW, str).write(structure) | {
        _THETAS: [structure["rope_theta"] if rotated else 0 for rotated in structure.each("rotated")],
        _FEEDS: ["sparse"] * structure["layers"],
    }


def _require_plain_head(config: Config, fields: Fields) -> Fields:
    if fields["tied"] or not fields["logit_cap"]:
        raise Unmapped("transformers never ties Muse Spark's LM head, and always caps its logits.")
    return {}


_TEXT = decoder_family(
    "muse_spark_text",
    "",
    settings=[
        Derived(("rope_parameters",), _read_rope, _write_rope),
        Derived(("layer_types", "sliding_window", _THETAS, _FEEDS), _read_layers, _write_layers),
        Key("num_local_experts", "experts", default=256),
        Key("num_experts_per_tok", "experts_per_token", default=8),
        Key("moe_intermediate_size", "expert_size", default=4096),
        Key("moe_hidden_size", "expert_latent_size", default=4096),
        Key("routed_scaling_factor", "router_scale", default=1.0),
        Key("qk_scale_factor", "query_scale", default=5.4730064863875),
        Key("output_multiplier", "logit_multiplier", default=0.1767766952966369),
        Key("post_norm_eps", "output_norm_eps", default=1e-8),
        Key("residual_gate_temperature", "residual_temperature", default=0.3),
        Key("final_logit_softcapping", "logit_cap", default=20.0),
        Usually("attention_bias", False),
    ],
    layer=[
        *FUSED_EXPERTS,
        Rule("self_attn.gate_proj", "attention.gate"),
        Rule("post_attention_residual_gate.gate", "attention.residual_gate.weight"),
        Rule("pre_feedforward_layernorm", "moe.norm"),
        Rule("mlp.gate.e_score_correction_bias", "moe.selection.bias"),
        Rule("mlp.pre_expert_proj", "moe.latent_down"),
        Rule("mlp.pre_expert_norm", "moe.latent_norm"),
        Rule("mlp.experts.post_expert_norm", "moe.expert_gain"),
        Rule("mlp.post_expert_proj", "moe.latent_up"),
        Rule("post_feedforward_layernorm", "moe.output_gain"),
        Rule("post_feedforward_residual_gate.gate", "moe.residual_gate.weight"),
    ],
    defaults={"num_key_value_heads": 16, "head_dim": 64, "max_position_embeddings": 1048576}
    | {"rms_norm_eps": 1e-5, "rope_theta": UNUSED, "rope_scaling": UNUSED},
    centred=["layers.*"],
    mixer=GatedResidualAttention,
    feed=GatedResidualExperts,
    attention_gate=True,
    router_normalised=True,
    **latent.BIASED_SIGMOID,
)

_PARTS = ("vision_tower", "vision_adapter", "vision_projection", "audio_tower")
_FAMILY = with_vision(
    replace(_TEXT, respelt=dict, may_not_fit=True),
    "muse_spark",
    "MuseSparkForConditionalGeneration",
    "muse",
    [Rule(f"{part}.", f"{part}.") for part in _PARTS],
    text_may_tie=True,
)
MUSE_SPARK = replace(_FAMILY, settings=[*_FAMILY.settings, Derived((), _require_plain_head)])
