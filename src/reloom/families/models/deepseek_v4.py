"""DeepSeek-V4."""

from dataclasses import replace

from reloom.families.tables import compressed_attention, deepseek_v4_names, latent
from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.families.tables.mixtures import shared_experts
from reloom.model.blocks.compressed_attention import CompressedAttention
from reloom.model.blocks.streams import StreamExperts
from reloom.model.config import Key, Usually

_SCORES = {name: name for name in ("sqrtsoftplus", "sigmoid")}

_FAMILY = decoder_family(
    "deepseek_v4",
    "DeepseekV4",
    settings=[
        Key("n_routed_experts", "experts", also="num_local_experts"),
        Key("moe_intermediate_size", "expert_size", "ffn_size", also="intermediate_size"),
        Key("num_experts_per_tok", "experts_per_token", default=6),
        Key("scoring_func", "router_score", default="sqrtsoftplus", means=_SCORES),
        Key("routed_scaling_factor", "router_scale", default=1.5),
        Key("swiglu_limit", "activation_limit", default=10.0),
        shared_experts("n_shared_experts", 1),
        Key("q_lora_rank", "query_rank", default=1024),
        Key("o_groups", "output_groups", default=8),
        Key("o_lora_rank", "output_rank", default=1024),
        Key("sliding_window", "window", default=128),
        Key("index_n_heads", "index_heads", default=64),
        Key("index_head_dim", "index_head_size", default=128),
        Key("index_topk", "index_tokens", default=512),
        Key("hc_mult", "streams", default=4),
        Key("hc_sinkhorn_iters", "stream_iterations", default=20),
        Key("hc_eps", "stream_eps", default=1e-6),
        compressed_attention.SETTINGS,
        latent.PREDICTION_LAYERS,
        Usually("norm_topk_prob", True, stated=True),
        Usually("topk_method", "noaux_tc", stated=True),  # Without it, vLLM builds no router bias.
        *(Usually(key, False) for key in ("attention_bias", "mlp_bias")),
    ],
    defaults={"num_key_value_heads": 1, "head_dim": 512, "max_position_embeddings": 1048576}
    | dict.fromkeys(("intermediate_size", "rope_theta", "rope_scaling"), UNUSED),
    quantised={},
    mixer=CompressedAttention,
    feed=StreamExperts,
    router_normalised=True,
)

DEEPSEEK_V4 = replace(
    _FAMILY,
    classes={"DeepseekV4ForCausalLM": {"lm_head"}},
    schema=deepseek_v4_names.SCHEMA,
    live_rules=deepseek_v4_names.LIVE,
    respelt=dict,
)
