"""Qwen4-Exp's model configs. Bridge builds a hybrid model in which each layer has both of its blocks."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables import gated_streams
from reloom.layouts.megatron.providers import vision
from reloom.layouts.megatron.providers.base import UNSTRETCHED, Provider, require_unstretched
from reloom.layouts.megatron.tables.mamba2 import PATTERN
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.gated_streams import GatedStreamDeltaNet, GatedStreamExperts
from reloom.model.config import Config, Derived, Fields, Key, Usually, setting
from reloom.model.structure import Structure

_MODULES = "qwen.modeling_qwen4_exp"
_GATE, _END = "linear_attention_output_gate_activation", "ple_eos_token_id"
_ENDS = "eos_token_ids"  # Bridge ignores this one and split_ngram_parts, which keep what the source had.
# These choose kernels and what is trained where, or repeat what another field says.
_IDLE = (
    PATTERN,
    "is_hybrid_model",
    "qsa_force_sparse",
    "qwen4_mrope",
    "mhc_variant",
    "ple_embedding_sharding",
)
_IDLE_TOO = ("ple_freeze_ngram_embeddings", "apply_rotary_pos_emb_in_fp32", "vision_recompute_granularity")


def _read_layers(args: Config, fields: Fields) -> Fields:
    require_unstretched(fields)
    if fields["feed"] is not Experts:
        raise ReloomError("The run should have experts in every layer, as Qwen4-Exp has.")
    is_sigmoid = args.get(_GATE) == "sigmoid"
    return {"feed": GatedStreamExperts, "delta_gate": "sigmoid" if is_sigmoid else fields["activation"]}


def _write_layers(structure: Structure) -> dict[str, Any]:
    return UNSTRETCHED | {
        "position_embedding_type": "rope",
        "experimental_attention_variant": "gdn",
        "linear_attention_freq": [int(mixer is GatedStreamDeltaNet) for mixer in structure.each("mixer")],
        _GATE: structure["delta_gate"],
    }


def _read_ends(args: Config, fields: Fields) -> Fields:
    return gated_streams.read_ends(args.get(_END), _END) | {"end_tokens": args.get(_ENDS)}


def _write_ends(structure: Structure) -> dict[str, Any]:
    return {
        _END: structure["ngram_end"],
        _ENDS: gated_streams.ends_of(structure),
        "ple_unigram_vocab_size": structure["vocab_size"],
    }


TEXT = Provider(
    classes=[f"{_MODULES}.model_config.Qwen4ExpModelConfig"],
    builder=f"{_MODULES}.Qwen4ExpModelBuilder",
    transformer=f"{_MODULES}.model_config.Qwen4ExpTransformerConfig",
    settings=[
        gated_streams.MIXERS,
        Derived((_GATE, *_IDLE, *_IDLE_TOO), _read_layers, _write_layers),
        Key("mhc_num_residual_streams", "gated_streams", default=4),
        Key("mhc_gated_residual_rank", "stream_rank"),
        Key("qsa_indexer_n_heads", "index_heads"),
        Key("qsa_indexer_head_dim", "index_head_size"),
        Key("qsa_indexer_compress_ratio", "index_block_size"),
        Key("qsa_indexer_budget", "index_budget"),
        Usually("qsa_indexer_kv_heads", 1),
        gated_streams.ngram_settings(
            {"length": "ple_ngram_size", "heads": "ple_heads_per_ngram", "base": "ple_ngram_vocab_size_base"}
            | {"multiple": "ple_ngram_vocab_divisible_by", "seed": "ple_seed"},
            Derived((_END, _ENDS, "ple_unigram_vocab_size"), _read_ends, _write_ends),
        ),
    ],
    only_for=["gated_streams"],
    lacks=["--pp"],
    numbers_layers=True,
)

_TOWER = vision.tower_row("qwen4", "qwen4_exp", "Qwen4ExpVisionConfig", **vision.FIXED_WHEN_REBUILT)


def _read_sections(args: Config, fields: Fields) -> Fields:
    if not isinstance(sections := args.get("mrope_section"), list | tuple):
        raise ReloomError("The run has a vision tower, but no mrope_section.")
    return {
        "position_sections": tuple(setting({"mrope_section": n}, "mrope_section", int, 0) for n in sections)
    }


def _write_tower(structure: Structure) -> dict[str, Any]:
    """Bridge takes the tower's keys as a plain mapping."""
    return {
        **_TOWER.write(structure),
        "vision_config": {**structure["vision_config"], "deepstack_visual_indexes": []},
        "mrope_section": list(structure["position_sections"]),
    }


WITH_TOWER = replace(
    TEXT,
    classes=[f"{_MODULES}.vl_model.Qwen4ExpVLModelConfig"],
    builder=f"{_MODULES}.vl_model.Qwen4ExpVLModelBuilder",
    fixed={"vision": "qwen4"},
    settings=[
        *TEXT.settings,
        Derived(("mrope_section",), _read_sections),
        Derived(_TOWER.keys, _TOWER.read, _write_tower),
    ],
    tower=vision.QWEN3_VL.tower,
    renaming=vision.QWEN3_VL.renaming,
)
