"""DeepSeek-V3, and GLM-4-MoE, which routes and predicts as it does."""

from reloom.families.tables import latent
from reloom.families.tables.decoder import decoder_family
from reloom.model.config import Key

DEEPSEEK_V3 = latent.latent_family(
    "deepseek_v3",
    "DeepseekV3",
    settings=[*latent.experts(dense_layers=3, groups=8, top_groups=4, scale=2.5), latent.OWN_NORM_EPS],
    defaults={"num_key_value_heads": 128, "max_position_embeddings": 4096},
    **latent.BIASED_SIGMOID,
)

GLM4_MOE = decoder_family(
    "glm4_moe",
    "Glm4Moe",
    settings=[
        *latent.experts(dense_layers=1, groups=1, top_groups=1, scale=1.0),
        Key("attention_bias", "qkv_bias", default=False),
        Key("use_qk_norm", "qk_norm", default=False),
        Key("partial_rotary_factor", "rotary_fraction", default=0.5),
    ],
    layer=latent.EXPERTS_AND_PREDICTION,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5},
    copies=latent.COPIES,
    **latent.BIASED_SIGMOID,
)
