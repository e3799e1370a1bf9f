"""Llama and Mistral."""

from reloom.errors import ReloomError
from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.windows import window_on_every_layer
from reloom.model.config import Config, Derived, Fields, Key, Usually


def _require_whole_heads(config: Config, fields: Fields) -> Fields:
    if fields["hidden_size"] % fields["heads"]:
        raise ReloomError(
            "transformers' Llama needs a hidden_size that is a multiple of num_attention_heads."
        )
    return {}


LLAMA = decoder_family(
    "llama",
    "Llama",
    settings=[
        Key("attention_bias", "qkv_bias", "attention_output_bias", default=False),
        Key("mlp_bias", "mlp_bias", default=False),
        Derived((), _require_whole_heads),
    ],
    defaults={"max_position_embeddings": 2048},
)

MISTRAL = decoder_family(
    "mistral",
    "Mistral",
    # With layer_types, transformers builds a Ministral.
    settings=[window_on_every_layer(default=4096), Usually("layer_types")],
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072},
)
