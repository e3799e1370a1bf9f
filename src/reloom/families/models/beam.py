"""Beam."""

from dataclasses import replace
from typing import Any

from reloom.errors import Unmapped
from reloom.families.tables import latent
from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.families.tables.mixtures import grouped_routing, mlp_layer_types
from reloom.families.tables.windows import FULL, SLIDING, layer_types, of_both_kinds, window_on
from reloom.model.blocks.depth_scaled import DepthScaledAttention
from reloom.model.config import Config, Derived, Fields, Key, Usually, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.structure import Structure
from reloom.model.vision_settings import section

_USUAL_THETA = 10000.0
_USUAL_ROPES = {SLIDING: {"rope_theta": _USUAL_THETA}, FULL: None}


def _read_layers(config: Config, fields: Fields) -> Fields:
    """A kind of layer whose rope_parameters are null has no positions."""

    def usual(layer: int) -> str:
        return SLIDING if (layer + 1) % 6 and layer + 1 < fields["layers"] else FULL

    types = layer_types(config, fields, (FULL, SLIDING), usual)
    stated = section(config, "rope_parameters") or _USUAL_ROPES
    ropes = {kind: section(stated, kind) for kind in set(types)}
    thetas = {setting(rope, "rope_theta", float) for rope in ropes.values() if rope}
    if len(thetas) > 1 or any(rope.get("rope_type", "default") != "default" for rope in ropes.values()):
        raise Unmapped("reloom maps its rope_parameters only with one rope_theta, unstretched.")
    return window_on(types, setting({"sliding_window": 512, **config}, "sliding_window", int, 0)) | {
        "rotated": per_layer(bool(ropes[kind]) for kind in types),
        "rope_theta": next(iter(thetas), _USUAL_THETA),
    }


def _write_layers(structure: Structure) -> dict[str, Any]:
    windows, rope = structure.each("window"), {"rope_type": "default", "rope_theta": structure["rope_theta"]}
    rotated = zip((FULL, SLIDING), of_both_kinds(structure, "rotated"), strict=True)
    return {
        "layer_types": [SLIDING if window else FULL for window in windows],
        "sliding_window": max(windows) or 512,
        "rope_parameters": {kind: rope if is_rotated else None for kind, is_rotated in rotated},
    }


_FAMILY = decoder_family(
    "beam",
    "Beam",
    settings=[
        Derived(("layer_types", "sliding_window", "rope_parameters"), _read_layers, _write_layers),
        Key("num_experts", "experts", default=256),
        Key("num_experts_per_tok", "experts_per_token", default=8),
        Key("moe_intermediate_size", "expert_size"),
        *grouped_routing(groups=8, top_groups=4, scale=2.5),
        mlp_layer_types(dense_layers=3, obeys_count=False),
        Key("final_logit_softcapping", "logit_cap", default=30.0, null=0.0),
        Usually("attention_bias", False),
    ],
    layer=[
        Rule("self_attn.gate_proj", "attention.gate"),
        Rule("self_attn.gate_bias", "attention.head_gate.bias"),
        Rule("post_attention_layernorm", "attention.output_norm"),
        Rule("mlp.gate.e_score_correction_bias", "moe.selection.bias"),
        *(Rule("pre_feedforward_layernorm", f"{feed}.norm") for feed in ("mlp", "moe")),
        *(Rule("post_feedforward_layernorm", f"{feed}.output_norm") for feed in ("mlp", "moe")),
    ],
    defaults={"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
    | dict.fromkeys(("rope_theta", "rope_scaling"), UNUSED),
    mixer=DepthScaledAttention,
    qk_norm=True,
    attention_gate=True,
    output_norms=True,
    **latent.BIASED_SIGMOID,
)

BEAM = replace(_FAMILY, classes={"BeamForCausalLM": {"lm_head"}, "BeamModel": set()}, respelt=dict)
