"""Granite: Llama with four multipliers, which Megatron lacks."""

from typing import Any

from reloom.families.models.qwen import ATTENTION_BIAS
from reloom.families.tables.decoder import decoder_family
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.structure import Structure

_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")


def _read(config: Config, fields: Fields) -> Fields:
    """Even at their defaults they are not Llama's: the attention's takes the place of the usual scale."""
    return {"other": {key: setting(config, key, float, 1.0) for key in _MULTIPLIERS}}


def _write(structure: Structure) -> dict[str, Any]:
    return {key: structure.other[key] for key in _MULTIPLIERS if key in structure.other}


GRANITE = decoder_family(
    "granite",
    "Granite",
    settings=[
        ATTENTION_BIAS,
        Key("mlp_bias", "mlp_bias", default=False),
        Derived(_MULTIPLIERS, _read, _write),
    ],
    defaults={"max_position_embeddings": 2048},
)
