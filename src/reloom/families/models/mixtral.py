"""Mixtral."""

from reloom.families.live_names import FUSED_EXPERTS
from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.mixtures import EXPERTS_OF_INTERMEDIATE_SIZE
from reloom.families.tables.windows import window_on_every_layer
from reloom.model.blocks.experts import Experts
from reloom.model.config import Key
from reloom.model.packing import Rule

LAYER = [
    Rule("block_sparse_moe.gate", "moe.router", also=("mlp.gate",)),
    Rule("block_sparse_moe.experts.{}.w1", "moe.experts.{}.gate"),
    Rule("block_sparse_moe.experts.{}.w3", "moe.experts.{}.up"),
    Rule("block_sparse_moe.experts.{}.w2", "moe.experts.{}.down"),
]
LIVE = [*FUSED_EXPERTS, Rule("mlp.gate", "moe.router")]

MIXTRAL = decoder_family(
    "mixtral",
    "Mixtral",
    settings=[
        window_on_every_layer(),
        Key("num_local_experts", "experts", default=8, also="num_experts"),
        Key("num_experts_per_tok", "experts_per_token", default=2),
        EXPERTS_OF_INTERMEDIATE_SIZE,
    ],
    layer=LAYER,
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    live=LIVE,
    feed=Experts,
    router_normalised=True,
)
