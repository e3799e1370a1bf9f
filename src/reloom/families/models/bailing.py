"""Ling 2, whose code lives beside its weights, and the names that Sarvam's mixture shares with it."""

from dataclasses import replace

from reloom.families.tables import latent
from reloom.families.tables.decoder import MLP, decoder_family
from reloom.families.tables.mixtures import first_dense_layers, grouped_routing, shared_experts
from reloom.model.config import Key, Usually
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within

OUTSIDE = [Rule("model.word_embeddings", "embedding.words")]
LAYER = [
    Rule("attention.query_key_value", Pack("attention.query", "attention.key", "attention.value")),
    Rule("attention.query_layernorm", "attention.query_norm"),
    Rule("attention.key_layernorm", "attention.key_norm"),
    Rule("attention.dense", "attention.output"),
    Rule("mlp.gate.expert_bias", "moe.selection.bias"),
    *within("mlp.shared_experts.", "moe.shared.", MLP),
    *latent.PREDICTION_INPUTS,
    Rule("final_layernorm", "prediction.final_norm"),
]

BAILING_MOE_V2 = decoder_family(
    "bailing_moe_v2",
    "BailingMoeV2",
    settings=[
        Key("num_experts", "experts"),
        Key("num_experts_per_tok", "experts_per_token", default=8),
        Key("moe_intermediate_size", "expert_size"),
        *grouped_routing(groups=8, top_groups=4, scale=1.0),
        shared_experts("num_shared_experts", 1),
        first_dense_layers(1),
        Key("num_nextn_predict_layers", "prediction_layers", default=0),
        Key("use_qkv_bias", "qkv_bias", default=False),
        Key("use_bias", "attention_output_bias", default=False),
        Key("use_qk_norm", "qk_norm", default=True),
        Key("partial_rotary_factor", "rotary_fraction", default=1.0),
        # Serving engines obey these, and the model's own code has only the usual values.
        Usually("score_function", "sigmoid", stated=True),
        Usually("moe_router_enable_expert_bias", True, stated=True),
        Usually("norm_head", False),
    ],
    layer=LAYER,
    live=(),
    outside=OUTSIDE,
    defaults={"num_key_value_heads": 4, "head_dim": 128, "rope_theta": 6e5},
    **latent.BIASED_SIGMOID,
)

# The same classes are also published under the first generation's type.
BAILING_MOE = replace(BAILING_MOE_V2, model_type="bailing_moe")
