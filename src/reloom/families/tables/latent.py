"""What the families with latent attention share."""

from collections.abc import Mapping, Sequence
from typing import Any

from reloom.families.tables.decoder import MLP, decoder_family
from reloom.families.tables.mixtures import first_dense_layers, grouped_routing, shared_experts
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.config import Config, Derived, Fields, Key, Setting, Usually, setting
from reloom.model.family import Family
from reloom.model.packing import Rule
from reloom.model.roles import OUTPUT, WORDS
from reloom.model.schema import within
from reloom.model.structure import Structure

NORM_EPS = 1e-6  # of the latents in transformers, whatever rms_norm_eps says

PREDICTION_INPUTS = [
    Rule("enorm", "prediction.embedding_norm"),
    Rule("hnorm", "prediction.hidden_norm"),
    Rule("eh_proj", "prediction.projection"),
]
EXPERTS_AND_PREDICTION = [
    Rule("mlp.gate.e_score_correction_bias", "moe.selection.bias"),
    *within("mlp.shared_experts.", "moe.shared.", MLP),
    *PREDICTION_INPUTS,
    Rule("shared_head.norm", "prediction.final_norm"),
]
COPIES = {"model.layers.{}.embed_tokens.weight": WORDS, "model.layers.{}.shared_head.head.weight": OUTPUT}
BIASED_SIGMOID: dict[str, Any] = {"router_score": "sigmoid", "router_selection_bias": True}
# The models' own code and serving engines obey these; transformers has only the usual values.
USUAL_ROUTING = [
    Usually("scoring_func", "sigmoid", stated=True),
    Usually("topk_method", "noaux_tc", stated=True),
    Usually("moe_layer_freq", 1, stated=True),
]
# For a family whose published models agree with transformers on that epsilon, so that any other is refused.
OWN_NORM_EPS = Derived(
    (), lambda config, fields: {"latent_norm_eps": 0.0 if fields["norm_eps"] == NORM_EPS else NORM_EPS}
)

ATTENTION = [
    Rule("q_proj", "query_direct"),
    Rule("q_a_proj", "query_down"),
    Rule("q_a_layernorm", "query_latent_norm"),
    Rule("q_b_proj", "query_up"),
    Rule("kv_a_proj_with_mqa", "kv_down"),
    Rule("kv_a_layernorm", "kv_latent_norm"),
    Rule("kv_b_proj", "kv_up"),
    Rule("indexer.wq_b", "index_query"),
    Rule("indexer.wk", "index_key"),
    Rule("indexer.k_norm", "index_key_norm"),
    Rule("indexer.weights_proj", "index_mix"),
]


def latent_family(
    model_type: str, stem: str, settings: Sequence[Setting], defaults: Mapping[str, Any], **fixed: Any
) -> Family:
    """It works as `decoder_family` does. `defaults` may also have those of the latent attention's keys."""

    def read_heads(config: Config, fields: Fields) -> Fields:
        unrotated = setting(config, "qk_nope_head_dim", int, defaults.get("qk_nope_head_dim", 128))
        return {"head_size": unrotated + fields["rotated_head_size"]}

    def write_heads(structure: Structure) -> dict[str, Any]:
        return {"qk_nope_head_dim": structure["head_size"] - structure["rotated_head_size"]}

    attention: list[Setting] = [
        Key("q_lora_rank", "query_rank", default=defaults.get("q_lora_rank", 1536), null=0),
        Key("kv_lora_rank", "kv_rank"),
        Key("qk_rope_head_dim", "rotated_head_size", default=64),
        Key("v_head_dim", "value_head_size", default=defaults.get("v_head_dim", 128)),
        Derived(("qk_nope_head_dim",), read_heads, write_heads),
        Key("attention_bias", "qkv_bias", "attention_output_bias", default=False),
        Usually("rope_interleave", True),
    ]
    return decoder_family(
        model_type,
        stem,
        [*settings, *attention],
        [*EXPERTS_AND_PREDICTION, *within("self_attn.", "attention.", ATTENTION)],
        defaults,
        copies=COPIES,
        **{"mixer": LatentAttention, **fixed},
    )


def expert_counts(per_token: int | None = 8) -> list[Setting]:
    return [
        Key("n_routed_experts", "experts", also="num_local_experts"),
        Key("moe_intermediate_size", "expert_size"),
        Key("num_experts_per_tok", "experts_per_token", default=per_token),
    ]


PREDICTION_LAYERS = Key("num_nextn_predict_layers", "prediction_layers", default=0, also="num_mtp_layers")


def experts(dense_layers: int, groups: int, top_groups: int, scale: float) -> list[Setting]:
    return [
        *expert_counts(),
        *grouped_routing(groups, top_groups, scale),
        PREDICTION_LAYERS,
        shared_experts("n_shared_experts", 1),
        first_dense_layers(dense_layers),
        *USUAL_ROUTING,
    ]
