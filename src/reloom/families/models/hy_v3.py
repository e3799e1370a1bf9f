"""Tencent's Hy3."""

from reloom.families.live_names import FUSED_EXPERTS
from reloom.families.models.qwen import ATTENTION_BIAS
from reloom.families.tables.decoder import MLP, decoder_family, restated
from reloom.families.tables.latent import PREDICTION_INPUTS
from reloom.families.tables.mixtures import mlp_layer_types, shared_experts
from reloom.model.config import Key, Usually
from reloom.model.packing import Rule
from reloom.model.schema import within

HY_V3 = decoder_family(
    "hy_v3",
    "HYV3",
    settings=[
        ATTENTION_BIAS,
        Key("mlp_bias", "mlp_bias", default=False),
        Key("num_experts", "experts", also="num_local_experts"),
        Key("num_experts_per_tok", "experts_per_token", default=8),
        Key("moe_intermediate_size", "expert_size"),
        Key("router_scaling_factor", "router_scale", default=2.826),
        Key("num_nextn_predict_layers", "prediction_layers", default=0),
        shared_experts("num_shared_experts", 1),
        mlp_layer_types(dense_layers=1, obeys_count=False),
        # Serving engines obey these; transformers has only the usual values.
        *(Usually(key, True, stated=True) for key in ("route_norm", "qk_norm")),
        restated("expert_hidden_dim", lambda structure: structure["expert_size"]),
    ],
    layer=[
        Rule("mlp.router.gate", "moe.router"),
        Rule("mlp.expert_bias", "moe.selection.bias"),
        *within("mlp.shared_mlp.", "moe.shared.", MLP),
        *PREDICTION_INPUTS,
        Rule("final_layernorm", "prediction.final_norm"),
    ],
    live=[
        *FUSED_EXPERTS,
        Rule("mlp.gate", "moe.router"),
        Rule("mlp.e_score_correction_bias", "moe.selection.bias"),
        *within("mlp.shared_experts.", "moe.shared.", MLP),
    ],
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 11158840.0,
    },
    qk_norm=True,
    router_score="sigmoid",
    router_normalised=True,
    router_selection_bias=True,
)
