"""ERNIE 4.5 without experts."""

from reloom.families.tables.decoder import decoder_family
from reloom.model.config import Key

ERNIE4_5 = decoder_family(
    "ernie4_5",
    "Ernie4_5",
    settings=[Key("use_bias", "qkv_bias", "attention_output_bias", "mlp_bias", default=False)],
    defaults={
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "tie_word_embeddings": True,
    },
    rope_interleaved=True,
)
