"""Mixtral."""

from reloom.families.decoder import decoder_family, window_on_every_layer
from reloom.model.config import Derived, Key
from reloom.model.schema import Rule

MIXTRAL = decoder_family(
    "mixtral",
    "Mixtral",
    settings=[
        window_on_every_layer(),
        Key("num_local_experts", "experts", default=8, also="num_experts"),
        Key("num_experts_per_tok", "experts_per_token", default=2),
        Derived(
            ("intermediate_size",),
            lambda config, fields: {"expert_size": fields["ffn_size"]},
            lambda arch: {"intermediate_size": arch.expert_size},
        ),
    ],
    layer=[
        Rule("block_sparse_moe.gate", "moe.router", also=("mlp.gate",)),
        Rule("block_sparse_moe.experts.{}.w1", "moe.experts.{}.gate"),
        Rule("block_sparse_moe.experts.{}.w3", "moe.experts.{}.up"),
        Rule("block_sparse_moe.experts.{}.w2", "moe.experts.{}.down"),
    ],
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    router_normalised=True,
)
