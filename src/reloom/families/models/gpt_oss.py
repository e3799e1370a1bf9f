"""gpt-oss."""

from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.families.tables.mixtures import EXPERTS_OF_INTERMEDIATE_SIZE
from reloom.families.tables.windows import FULL, SLIDING, window_by_layer_types
from reloom.model.blocks.experts import Experts
from reloom.model.config import Key, Usually
from reloom.model.packing import Pack, Rule

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_GATE_AND_UP = Pack("moe.experts.{}.gate", "moe.experts.{}.up", per="row")

GPT_OSS = decoder_family(
    "gpt_oss",
    "GptOss",
    settings=[
        window_by_layer_types(128, lambda layer: FULL if layer % 2 else SLIDING),
        Key("attention_bias", "qkv_bias", "attention_output_bias", default=True),
        Key("num_local_experts", "experts", default=128, also="num_experts"),
        Key("num_experts_per_tok", "experts_per_token", default=4),
        EXPERTS_OF_INTERMEDIATE_SIZE,
        Key("swiglu_limit", "activation_limit", default=7.0),
        Usually("swiglu_alpha", 1.702),  # which makes the gate the quick GELU
    ],
    layer=[
        Rule("self_attn.sinks", "attention.sinks.weight"),
        Rule("mlp.router", "moe.router"),
        Rule("mlp.experts.gate_up_proj", _GATE_AND_UP, transposed=True, stacked=True, suffixes=("", "_bias")),
        Rule(
            "mlp.experts.down_proj",
            "moe.experts.{}.down",
            transposed=True,
            stacked=True,
            suffixes=("", "_bias"),
        ),
    ],
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "hidden_act": UNUSED,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_theta": 150000.0,
        "rope_scaling": _YARN,
    },
    live=(),
    quantised={
        "mxfp4": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    },
    feed=Experts,
    attention_sinks=True,
    activation="quick_gelu",
    activation_offset=1.0,
    mlp_bias=True,
    router_normalised=True,
)
