"""Qwen3.5 without its vision tower, dense and with experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from reloom.families.models.qwen import ATTENTION_BIAS, SHARED_EXPERT
from reloom.families.tables import delta_net
from reloom.families.tables.decoder import UNUSED, position_sections
from reloom.model.blocks.experts import Experts
from reloom.model.config import Key, Setting
from reloom.model.family import Family
from reloom.model.packing import Pack, Rule
from reloom.model.rope import with_rope_parameters

LAYER = [
    *SHARED_EXPERT,
    Rule("linear_attn.in_proj_qkv", Pack("delta.query", "delta.key", "delta.value")),
    Rule("linear_attn.in_proj_z", "delta.gate"),
    Rule("linear_attn.in_proj_b", "delta.beta"),
    Rule("linear_attn.in_proj_a", "delta.alpha"),
]


def _as_written(config: dict[str, Any]) -> dict[str, Any]:
    """transformers keeps DeltaNet's state in float32, and vLLM does so only if the config says it."""
    return with_rope_parameters(config) | {"mamba_ssm_dtype": config.get("mamba_ssm_dtype", "float32")}


def _family(model_type: str, stem: str, settings: Sequence[Setting], **more: Any) -> Family:
    shared = [
        ATTENTION_BIAS,
        Key("partial_rotary_factor", "rotary_fraction", default=0.25),
        position_sections(),
        Key("mtp_num_hidden_layers", "prediction_layers", default=0, quiet=True),
    ]
    family = delta_net.family(model_type, stem, [*shared, *settings], LAYER, **more)
    return replace(family, as_written=_as_written)


QWEN3_5_TEXT = _family("qwen3_5_text", "Qwen3_5", [], defaults={"num_key_value_heads": 4, "head_dim": 256})

QWEN3_5_MOE_TEXT = _family(
    "qwen3_5_moe_text",
    "Qwen3_5Moe",
    [
        Key("num_experts", "experts"),
        Key("num_experts_per_tok", "experts_per_token", default=8),
        Key("moe_intermediate_size", "expert_size", "ffn_size"),
        Key("shared_expert_intermediate_size", "shared_expert_size", default=512),
    ],
    defaults={"num_key_value_heads": 2, "head_dim": 256, "intermediate_size": UNUSED},
    feed=Experts,
    router_normalised=True,
    shared_expert_gate=True,
)
