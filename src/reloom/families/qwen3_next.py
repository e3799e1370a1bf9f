"""Qwen3-Next."""

from reloom.families import delta_net
from reloom.families.decoder import decoder_family
from reloom.families.qwen import ATTENTION_BIAS, SHARED_EXPERT, experts
from reloom.model.blocks.attention import Attention
from reloom.model.config import Key
from reloom.model.packing import Pack, Rule

QWEN3_NEXT = decoder_family(
    "qwen3_next",
    "Qwen3Next",
    settings=[
        *delta_net.SETTINGS,
        *experts(normalised=True),
        ATTENTION_BIAS,
        Key("partial_rotary_factor", "rotary_fraction", default=0.25),
        Key("num_experts_per_tok", "experts_per_token", default=10),
        Key("shared_expert_intermediate_size", "shared_expert_size", default=512),
    ],
    layer=[
        *delta_net.LAYER,
        *SHARED_EXPERT,
        Rule("self_attn.q_proj", Pack("attention.query", "attention.gate", per="head")),
        Rule(
            "linear_attn.in_proj_qkvz",
            Pack("delta.query", "delta.key", "delta.value", "delta.gate", per="group"),
        ),
        Rule("linear_attn.in_proj_ba", Pack("delta.beta", "delta.alpha", per="group")),
    ],
    defaults={"num_key_value_heads": 2, "head_dim": 256},
    predictions="mtp.layers.{}.",
    outside=[
        Rule("mtp.pre_fc_norm_embedding", "predictions.{}.prediction.embedding_norm"),
        Rule("mtp.pre_fc_norm_hidden", "predictions.{}.prediction.hidden_norm"),
        Rule("mtp.fc", "predictions.{}.prediction.projection"),
        Rule("mtp.norm", "predictions.{}.prediction.final_norm"),
    ],
    centred=[
        "*.norm.weight",
        "*final_norm.weight",
        "*.attention.*",
        "*.prediction.*",
    ],  # all but DeltaNet's output's
    prediction_mixer=Attention,
    qk_norm=True,
    attention_gate=True,
    shared_expert_gate=True,
)
