"""Phi-3."""

from dataclasses import replace
from typing import Any

from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.windows import window_on_every_layer
from reloom.model.config import Key
from reloom.model.packing import Pack, Rule


def _for_older_readers(config: dict[str, Any]) -> dict[str, Any]:
    """Phi-3 of transformers 4 allows no other key in rope_scaling than `type` and the factors."""
    if not (scaling := dict(config.get("rope_scaling") or {})):
        return config
    length = "original_max_position_embeddings"
    if length in scaling:
        config.setdefault(length, scaling.pop(length))
    kind = scaling.pop("rope_type")
    return config | {"rope_scaling": scaling | {"type": kind}}


_FAMILY = decoder_family(
    "phi3",
    "Phi3",
    settings=[window_on_every_layer(), Key("partial_rotary_factor", "rotary_fraction", default=1.0)],
    layer=[
        Rule("self_attn.qkv_proj", Pack("attention.query", "attention.key", "attention.value")),
        Rule("mlp.gate_up_proj", Pack("mlp.gate", "mlp.up")),
    ],
    defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    # Its config refuses, or reads as longrope, every other type.
    rope_types=("longrope", "su"),
)

PHI3 = replace(_FAMILY, as_written=_for_older_readers)
