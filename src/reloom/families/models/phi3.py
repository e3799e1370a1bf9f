"""Phi-3."""

from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.windows import window_on_every_layer
from reloom.model.config import Key
from reloom.model.packing import Pack, Rule

PHI3 = decoder_family(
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
