"""Qwen3-Next."""

from reloom.families.models.qwen import ATTENTION_BIAS, SHARED_EXPERT, experts
from reloom.families.tables import delta_net
from reloom.model.config import Key
from reloom.model.packing import Pack, Rule

QWEN3_NEXT = delta_net.family(
    "qwen3_next",
    "Qwen3Next",
    settings=[
        *experts(normalised=True),
        ATTENTION_BIAS,
        Key("partial_rotary_factor", "rotary_fraction", default=0.25),
        Key("num_experts_per_tok", "experts_per_token", default=10),
        Key("shared_expert_intermediate_size", "shared_expert_size", default=512),
    ],
    layer=[
        *SHARED_EXPERT,
        Rule(
            "linear_attn.in_proj_qkvz",
            Pack("delta.query", "delta.key", "delta.value", "delta.gate", per="group"),
        ),
        Rule("linear_attn.in_proj_ba", Pack("delta.beta", "delta.alpha", per="group")),
    ],
    defaults={"num_key_value_heads": 2, "head_dim": 256},
    shared_expert_gate=True,
)
