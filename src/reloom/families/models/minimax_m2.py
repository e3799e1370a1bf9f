"""MiniMax-M2."""

from typing import Any

from reloom.families.models import mixtral
from reloom.families.tables import latent
from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.mixtures import EXPERTS_OF_INTERMEDIATE_SIZE
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config, Derived, Fields, Key, Usually, setting
from reloom.model.packing import Rule
from reloom.model.structure import Structure


def _read_rotated(config: Config, fields: Fields) -> Fields:
    usual = setting(config, "rotary_dim", int, fields["head_size"]) / fields["head_size"]
    return {"rotary_fraction": setting(config, "partial_rotary_factor", float, usual)}


def _write_rotated(structure: Structure) -> dict[str, Any]:
    fraction = structure["rotary_fraction"]
    return {"rotary_dim": int(structure["head_size"] * fraction), "partial_rotary_factor": fraction}


MINIMAX_M2 = decoder_family(
    "minimax_m2",
    "MiniMaxM2",
    settings=[
        Derived(("rotary_dim", "partial_rotary_factor"), _read_rotated, _write_rotated),
        Key("num_local_experts", "experts", default=256, also="num_experts"),
        Key("num_experts_per_tok", "experts_per_token", default=8),
        EXPERTS_OF_INTERMEDIATE_SIZE,
        # MiniMax's own code and serving engines obey these; transformers has only the usual values.
        Usually("scoring_func", "sigmoid", stated=True),
        Usually("use_routing_bias", True, stated=True),
        Usually("use_qk_norm", True, stated=True),
        Usually("qk_norm_type", "per_layer", stated=True),
        Usually("shared_intermediate_size", 0, stated=True),
        Usually("sliding_window"),
    ],
    layer=[*mixtral.LAYER, Rule("block_sparse_moe.e_score_correction_bias", "moe.selection.bias")],
    live=[*mixtral.LIVE, Rule("mlp.e_score_correction_bias", "moe.selection.bias")],
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 196608,
        "rope_theta": 5e6,
    },
    feed=Experts,
    qk_norm=True,
    qk_norm_across_heads=True,
    router_normalised=True,
    **latent.BIASED_SIGMOID,
)
