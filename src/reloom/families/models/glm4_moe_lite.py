"""GLM-4.7-Flash."""

from reloom.families.tables import latent
from reloom.families.tables.mixtures import grouped_routing, mlp_layer_types, shared_experts

GLM4_MOE_LITE = latent.latent_family(
    "glm4_moe_lite",
    "Glm4MoeLite",
    settings=[
        *latent.expert_counts(per_token=4),
        *grouped_routing(groups=1, top_groups=1, scale=1.8),
        *latent.USUAL_ROUTING,
        latent.PREDICTION_LAYERS,
        shared_experts("n_shared_experts", 1),
        mlp_layer_types(dense_layers=1, obeys_count=False),
    ],
    defaults={"num_key_value_heads": 20, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5}
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
    **latent.BIASED_SIGMOID,
)
