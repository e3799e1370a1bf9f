"""MiMo-V2-Flash."""

from dataclasses import replace

from reloom.families.live_names import FUSED_EXPERTS
from reloom.families.tables import latent, mimo_attention
from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.families.tables.mixtures import grouped_routing, mlp_layer_types
from reloom.model.config import Key, Usually
from reloom.model.packing import Rule
from reloom.model.tower import PREDICTIONS

_PREFIX = "model.mtp.layers.{}."

_FAMILY = decoder_family(
    "mimo_v2_flash",
    "MiMoV2Flash",
    settings=[
        *latent.expert_counts(),
        *grouped_routing(groups=1, top_groups=1, scale=1.0),
        mlp_layer_types(dense_layers=1, obeys_count=False),
        Key("attention_bias", "qkv_bias", default=False),
        mimo_attention.SETTINGS,
        *latent.USUAL_ROUTING[:2],
        Usually("n_shared_experts", None, 0, stated=True),
        Usually("rope_scaling"),
    ],
    layer=[
        Rule("self_attn.attention_sink_bias", "attention.sinks.weight", also=("self_attn.sinks",)),
        Rule("mlp.gate.e_score_correction_bias", "moe.selection.bias"),
        *latent.PREDICTION_INPUTS,
        Rule("final_layernorm", "prediction.final_norm"),
    ],
    live=[*FUSED_EXPERTS, Rule("self_attn.sinks", "attention.sinks.weight")],
    outside=[Rule(_PREFIX + "pre_mlp_layernorm", PREDICTIONS + "mlp.norm")],
    predictions=_PREFIX,
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 192,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
    }
    | {"rope_theta": UNUSED, "rope_scaling": UNUSED},
    **latent.BIASED_SIGMOID,
)

MIMO_V2_FLASH = replace(_FAMILY, respelt=dict)
