"""MiniMax-M3."""

from dataclasses import replace
from typing import Any

from reloom.families.models import mixtral
from reloom.families.tables import block_index, latent
from reloom.families.tables.decoder import MLP, UNUSED, decoder_family
from reloom.families.tables.mixtures import dense_on, mlp_layer_types
from reloom.families.tables.vision import OLDER_NAMES, with_vision
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.indexed_attention import IndexedAttention
from reloom.model.config import Config, Derived, Fields, Key, Usually
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

_LISTED, _MARKS = "mlp_layer_types", "moe_layer_freq"
_FUSED = [Rule("gate_up_proj", Pack("gate", "up")), Rule("down_proj", "down")]


def _read_feeds(config: Config, fields: Fields) -> Fields:
    if config.get(_LISTED) is not None:
        return mlp_layer_types(0).read(config, fields)
    marks = block_index.marks_in(config, _MARKS, fields["layers"], 1)
    return dense_on([layer for layer, mark in enumerate(marks) if not mark], fields)


def _write_for_both(structure: Structure) -> dict[str, Any]:
    """transformers reads the first, and the published code and serving engines the others."""
    marks = [int(feed is Experts) for feed in structure.each("feed")]
    return {
        _LISTED: ["sparse" if mark else "dense" for mark in marks],
        _MARKS: marks,
        "rotary_dim": int(structure["head_size"] * structure["rotary_fraction"]),
        "hidden_act": "swigluoai",
    }


_TEXT = decoder_family(
    "minimax_m3_vl_text",
    "",
    settings=[
        Key("dense_intermediate_size", "ffn_size", default=12288),
        Key("intermediate_size", "expert_size", default=3072),
        Key("shared_intermediate_size", "shared_expert_size", default=3072),
        Key("num_local_experts", "experts", default=128, also="num_experts"),
        Key("num_experts_per_tok", "experts_per_token", default=4),
        Key("routed_scaling_factor", "router_scale", default=2.0),
        Key("swiglu_limit", "activation_limit", default=7.0),
        Key("partial_rotary_factor", "rotary_fraction", default=1.0),
        Derived((_LISTED, _MARKS, "rotary_dim", "hidden_act"), _read_feeds, _write_for_both),
        block_index.SETTINGS,
        Usually("swiglu_alpha", 1.702, stated=True),  # This makes the gate the quick GELU.
        # MiniMax's own code and serving engines obey these; transformers has only the usual values.
        *(Usually(key, True, stated=True) for key in ("use_gemma_norm", "use_qk_norm", "use_routing_bias")),
        Usually("scoring_func", "sigmoid", stated=True),
        Usually("qk_norm_type", "per_head", stated=True),
        Usually("n_shared_experts", 1, stated=True),
        Usually("attention_output_gate", False),
        Usually("swiglu_beta", 1.0),
    ],
    layer=[
        *mixtral.LAYER,
        Rule("block_sparse_moe.e_score_correction_bias", "moe.selection.bias"),
        *within("block_sparse_moe.shared_experts.", "moe.shared.", MLP),
        *(
            Rule(f"self_attn.index_{name}", f"attention.index_{role}")
            for name, role in block_index.MODULES.items()
        ),
    ],
    live=[
        *mixtral.LIVE,
        Rule("mlp.gate.e_score_correction_bias", "moe.selection.bias"),
        *within("mlp.", "mlp.", _FUSED),
        *within("mlp.shared_experts.", "moe.shared.", _FUSED),
        *(
            Rule(f"self_attn.indexer.{name}", f"attention.index_{role}")
            for name, role in block_index.MODULES.items()
        ),
    ],
    defaults={"num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 524288, "rope_theta": 5e6}
    | dict.fromkeys(("hidden_act", "intermediate_size"), UNUSED),
    centred=["*"],
    mixer=IndexedAttention,
    qk_norm=True,
    activation="quick_gelu",
    activation_offset=1.0,
    router_normalised=True,
    **latent.BIASED_SIGMOID,
)

MINIMAX_M3 = with_vision(
    replace(_TEXT, as_written=block_index.with_published_keys),
    "minimax_m3_vl",
    "MiniMaxM3SparseForConditionalGeneration",
    "minimax",
    [
        Rule("vision_tower.vision_model.", "tower."),
        Rule("multi_modal_projector.", "projector."),
        Rule("patch_merge_mlp.", "merger."),
    ],
    live=[
        Rule("vision_tower.", "tower."),
        Rule("vision_tower.embeddings.proj", "tower.embeddings.patch_embedding"),
        Rule("vision_tower.layers.", "tower.encoder.layers."),
        Rule("multi_modal_projector.merge_", "merger."),
    ],
    stored=OLDER_NAMES,
    text_may_tie=True,
)
