"""Muse Spark's blocks, whose norms are fused into no layer."""

from dataclasses import replace

from reloom.layouts.megatron.tables import attention, experts
from reloom.model.blocks.gated_residual import GatedResidualAttention, GatedResidualExperts
from reloom.model.packing import Rule
from reloom.model.schema import within

_ATTENTION = [
    Rule("input_layernorm", "norm"),
    *within("self_attention.", "", attention.RULES),
    Rule("self_attn_bda.gate", "residual_gate.weight"),
]
_EXPERTS = [
    Rule("pre_mlp_layernorm", "norm"),
    Rule("mlp.pre_expert_norm", "latent_norm"),
    Rule("mlp.experts.post_expert_norm", "expert_gain"),
    Rule("mlp_bda.post_norm", "output_gain"),
    Rule("mlp_bda.gate", "residual_gate.weight"),
]

TABLES = (
    replace(
        attention.TABLE,
        block=GatedResidualAttention,
        rules=lambda naming: within("", "attention.", _ATTENTION),
        layers=None,
    ),
    replace(
        experts.TABLE,
        block=GatedResidualExperts,
        rules=lambda naming: [*experts.RULES, *within("", "moe.", _EXPERTS)],
        layers=None,
    ),
)
