"""Sarvam's two mixtures, which transformers runs as GLM-4-MoE and as DeepSeek-V3."""

from dataclasses import replace
from typing import Any

from reloom.families.models import bailing
from reloom.families.models.deepseek import GLM4_MOE
from reloom.families.tables import latent
from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.mixtures import first_dense_layers, grouped_routing, shared_experts
from reloom.model.config import Config, Key, Setting, Usually
from reloom.model.rope import with_flat_rope


def _experts(per_token: int) -> list[Setting]:
    """Uses the keys that Sarvam's own code reads, which transformers reads too."""
    return [
        Key("num_experts", "experts", also="n_routed_experts"),
        Key("num_experts_per_tok", "experts_per_token", default=per_token),
        Key("moe_intermediate_size", "expert_size"),
        *grouped_routing(groups=1, top_groups=1, scale=2.5),
        shared_experts("num_shared_experts", 1, also="n_shared_experts"),
        first_dense_layers(1),
        latent.PREDICTION_LAYERS,
        Usually("score_function", "sigmoid"),
    ]


def _respelt(config: Config) -> dict[str, Any]:
    flat = with_flat_rope(config)
    if isinstance(scaling := flat.get("rope_scaling"), dict) and scaling.get("rope_type") == "deepseek_yarn":
        flat["rope_scaling"] = {key: scaling[key] for key in scaling if key != "type"} | {"rope_type": "yarn"}
    return flat


_ATTENTION = [
    Key("use_qkv_bias", "qkv_bias", default=False, also="attention_bias"),
    Key("use_qk_norm", "qk_norm", default=True),
    Key("partial_rotary_factor", "rotary_fraction", default=1.0),
]
_DEFAULTS = {"num_key_value_heads": 4, "head_dim": 64, "max_position_embeddings": 131072, "rope_theta": 8e6}
_MOE = decoder_family(
    "sarvam_moe",
    "Glm4Moe",
    [*_experts(6), *_ATTENTION],
    bailing.LAYER,
    _DEFAULTS,
    outside=bailing.OUTSIDE,
    **latent.BIASED_SIGMOID,
)
SARVAM_MOE = replace(
    _MOE, classes={"SarvamMoEForCausalLM": {"lm_head"}, **_MOE.classes}, live_rules=GLM4_MOE.live_schema.rules
)

_MLA_DEFAULTS = {"q_lora_rank": 0, "max_position_embeddings": 4096}
_MLA = latent.latent_family(
    "sarvam_mla",
    "DeepseekV3",
    _experts(8),
    _MLA_DEFAULTS,
    **latent.BIASED_SIGMOID,
)
SARVAM_MLA = replace(_MLA, classes={"SarvamMLAForCausalLM": {"lm_head"}, **_MLA.classes}, respelt=_respelt)
