"""Nemotron-4 and Minitron."""

from reloom.families.models.qwen import ATTENTION_BIAS
from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.model.config import Key

NEMOTRON = decoder_family(
    "nemotron",
    "Nemotron",
    settings=[
        ATTENTION_BIAS,
        Key("mlp_bias", "mlp_bias", default=False),
        Key("norm_eps", "norm_eps", default=1e-5),
        Key("partial_rotary_factor", "rotary_fraction", default=0.5),
    ],
    defaults={"hidden_act": "relu2", "rms_norm_eps": UNUSED, "max_position_embeddings": 4096},
    centred=["*"],
    norm="layer",
    gated=False,
)
