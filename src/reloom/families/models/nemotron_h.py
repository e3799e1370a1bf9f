"""Nemotron-H, with and without experts. Each of its layers is a single block."""

from reloom.families.tables import latent_experts, mamba2
from reloom.families.tables.decoder import MLP, UNUSED, decoder_family, stored_under
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.experts import Experts
from reloom.model.config import Key, only_with
from reloom.model.packing import Rule
from reloom.model.schema import within

_ATTENTION = [
    Rule("norm", "attention.norm"),
    *(Rule(f"mixer.{role[0]}_proj", f"attention.{role}") for role in ("query", "key", "value", "output")),
]
_FEED = [
    Rule("norm", "mlp.norm"),
    *within("mixer.", "mlp.", MLP),
    Rule("norm", "moe.norm"),
    *within("mixer.", "", latent_experts.RULES),
]

_AS_IN_MEMORY = decoder_family(
    "nemotron_h",
    "NemotronH",
    settings=[
        *mamba2.SINGLE_BLOCKS,
        Key("layer_norm_epsilon", "norm_eps", "mamba_norm_eps", default=1e-5),
        Key("mlp_hidden_act", "activation", default="relu2"),
        Key("mlp_bias", "mlp_bias", default=False),
        *mamba2.NEMOTRON_KEYS,
        only_with(Experts, latent_experts.KEYS),
    ],
    layer=[Rule("norm", "mamba.norm"), *within("mixer.", "mamba.", mamba2.RULES), *_ATTENTION, *_FEED],
    outside=[
        Rule("model.embeddings", "embedding.words"),
        Rule("model.norm_f", "final_norm"),
        *mamba2.prediction_in_two_layers(_ATTENTION, _FEED),
    ],
    live=latent_experts.LIVE,
    defaults=dict.fromkeys(
        ("num_hidden_layers", "hidden_act", "rms_norm_eps", "rope_theta", "rope_scaling"), UNUSED
    )
    | {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096},
    prediction_mixer=Attention,
    gated=False,
    positions="none",
    router_score="sigmoid",
    router_selection_bias=True,
)

NEMOTRON_H = stored_under("backbone.", _AS_IN_MEMORY)
