"""DeepSeek-V3, and GLM-4-MoE, which routes and predicts as it does."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.decoder import MLP, decoder_family, dense_layers_of, dense_on
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.config import Config, Derived, Fields, Key, Setting, Usually, setting
from reloom.model.packing import Rule
from reloom.model.roles import OUTPUT, WORDS
from reloom.model.schema import within
from reloom.model.structure import Structure

_LATENT_NORM_EPS = 1e-6  # fixed in transformers, whatever rms_norm_eps says
# DeepSeek's own code and serving engines obey these, with other defaults; transformers has only these values.
_FOR_ENGINES = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def _always(key: str, usual: Any) -> Setting:
    row = Usually(key, usual)
    return Derived(row.keys, row.read, lambda structure: {key: usual} | row.write(structure))


def _experts(dense_layers: int, groups: int, top_groups: int, scale: float) -> list[Setting]:
    def read(config: Config, fields: Fields) -> Fields:
        shared = setting({"n_shared_experts": 1, **config}, "n_shared_experts", int, 0)
        if not shared:
            raise ReloomError("transformers builds this family with at least one of n_shared_experts.")
        dense = setting(config, "first_k_dense_replace", int, dense_layers)
        return {
            "shared_expert_size": shared * fields["expert_size"],
            **dense_on(range(dense), fields),
            "router_group_score_experts": 2 if fields["router_top_groups"] < fields["router_groups"] else 0,
        }

    def write(structure: Structure) -> dict[str, Any]:
        shared = structure["shared_expert_size"] // (structure["expert_size"] or 1)
        return {"n_shared_experts": shared, "first_k_dense_replace": len(dense_layers_of(structure))}

    return [
        Key("n_routed_experts", "experts", also="num_local_experts"),
        Key("moe_intermediate_size", "expert_size"),
        Key("num_experts_per_tok", "experts_per_token", default=8),
        Key("norm_topk_prob", "router_normalised", default=True),
        Key("routed_scaling_factor", "router_scale", default=scale),
        Key("n_group", "router_groups", default=groups),
        Key("topk_group", "router_top_groups", default=top_groups),
        Key("num_nextn_predict_layers", "prediction_layers", default=0, also="num_mtp_layers"),
        Derived(("n_shared_experts", "first_k_dense_replace"), read, write),
        *(_always(key, usual) for key, usual in _FOR_ENGINES.items()),
    ]


def _read_latent_heads(config: Config, fields: Fields) -> Fields:
    return {
        "head_size": setting(config, "qk_nope_head_dim", int, 128) + fields["rotated_head_size"],
        "latent_norm_eps": 0.0 if fields["norm_eps"] == _LATENT_NORM_EPS else _LATENT_NORM_EPS,
    }


_LAYER = [
    Rule("mlp.gate.e_score_correction_bias", "moe.selection.bias"),
    *within("mlp.shared_experts.", "moe.shared.", MLP),
    Rule("enorm", "prediction.embedding_norm"),
    Rule("hnorm", "prediction.hidden_norm"),
    Rule("eh_proj", "prediction.projection"),
    Rule("shared_head.norm", "prediction.final_norm"),
]
_COPIES = {"model.layers.{}.embed_tokens.weight": WORDS, "model.layers.{}.shared_head.head.weight": OUTPUT}

DEEPSEEK_V3 = decoder_family(
    "deepseek_v3",
    "DeepseekV3",
    settings=[
        *_experts(dense_layers=3, groups=8, top_groups=4, scale=2.5),
        Key("q_lora_rank", "query_rank", default=1536, null=0),
        Key("kv_lora_rank", "kv_rank"),
        Key("qk_rope_head_dim", "rotated_head_size", default=64),
        Key("v_head_dim", "value_head_size", default=128),
        Derived(
            ("qk_nope_head_dim",),
            _read_latent_heads,
            lambda structure: {"qk_nope_head_dim": structure["head_size"] - structure["rotated_head_size"]},
        ),
        Key("attention_bias", "qkv_bias", "attention_output_bias", default=False),
        Usually("rope_interleave", True),
    ],
    layer=[
        *_LAYER,
        Rule("self_attn.q_proj", "attention.query_direct"),
        Rule("self_attn.q_a_proj", "attention.query_down"),
        Rule("self_attn.q_a_layernorm", "attention.query_latent_norm"),
        Rule("self_attn.q_b_proj", "attention.query_up"),
        Rule("self_attn.kv_a_proj_with_mqa", "attention.kv_down"),
        Rule("self_attn.kv_a_layernorm", "attention.kv_latent_norm"),
        Rule("self_attn.kv_b_proj", "attention.kv_up"),
    ],
    defaults={"num_key_value_heads": 128, "max_position_embeddings": 4096},
    copies=_COPIES,
    mixer=LatentAttention,
    router_score="sigmoid",
    router_selection_bias=True,
)

GLM4_MOE = decoder_family(
    "glm4_moe",
    "Glm4Moe",
    settings=[
        *_experts(dense_layers=1, groups=1, top_groups=1, scale=1.0),
        Key("attention_bias", "qkv_bias", default=False),
        Key("use_qk_norm", "qk_norm", default=False),
        Key("partial_rotary_factor", "rotary_fraction", default=0.5),
    ],
    layer=_LAYER,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5},
    copies=_COPIES,
    router_score="sigmoid",
    router_selection_bias=True,
)
