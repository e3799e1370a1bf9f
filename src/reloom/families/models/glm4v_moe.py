"""GLM-4.5V."""

from reloom.families.tables import latent
from reloom.families.tables.decoder import decoder_family, position_sections
from reloom.families.tables.vision import with_vision
from reloom.model.config import Key, Usually
from reloom.model.packing import Rule

_TEXT = decoder_family(
    "glm4v_moe_text",
    "",
    settings=[
        *latent.experts(dense_layers=1, groups=1, top_groups=1, scale=1.0),
        Key("attention_bias", "qkv_bias", default=True),
        Key("partial_rotary_factor", "rotary_fraction", default=0.5),
        Usually("use_qk_norm", False, stated=True),  # which serving engines obey
        position_sections((8, 12, 12), interleaved=False),
    ],
    layer=latent.EXPERTS_AND_PREDICTION,
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 65536, "rms_norm_eps": 1e-5},
    copies=latent.COPIES,
    **latent.BIASED_SIGMOID,
)

GLM4V_MOE = with_vision(
    _TEXT,
    "glm4v_moe",
    "Glm4vMoeForConditionalGeneration",
    "glm4v",
    [Rule("visual.", "")],
    text_may_tie=True,
)
