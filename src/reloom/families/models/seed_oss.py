"""Seed-OSS."""

from reloom.families.tables.decoder import decoder_family
from reloom.model.config import Key

SEED_OSS = decoder_family(
    "seed_oss",
    "SeedOss",
    settings=[
        Key("attention_bias", "qkv_bias", default=True),
        Key("attention_out_bias", "attention_output_bias", default=False),
        Key("mlp_bias", "mlp_bias", default=False),
    ],
    defaults={"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 524288},
)
