"""Gemma 4's two providers, which spell the same attention in two ways, without and with the towers."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables import sharing_attention as sharing
from reloom.families.tables.layer_inputs import BESIDE_TOWERS
from reloom.families.tables.windows import of_both_kinds
from reloom.layouts.megatron.providers import gemma
from reloom.layouts.megatron.providers.base import (
    UNSTRETCHED,
    Provider,
    require_unstretched,
    two_rotary_bases,
)
from reloom.layouts.megatron.providers.renaming import LANGUAGE_MODEL, Renaming
from reloom.layouts.megatron.providers.vision import config_class, tower_row
from reloom.model.blocks.layer_inputs import ClosingExperts, ClosingMlp
from reloom.model.blocks.sharing_attention import SharingAttention
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.layering import in_layer
from reloom.model.packing import Rule
from reloom.model.structure import Structure
from reloom.model.vision import VISION
from reloom.model.vision_settings import section
from reloom.model.vision_tensors import AUDIO

# By setting, the fields for the layers without a window.
_DENSE = {
    "head_size": "global_kv_channels",
    "kv_heads": "num_global_query_groups",
    "rotary_fraction": "full_attention_rope_partial_factor",
}
_SPARSE = {
    "head_size": "global_head_dim",
    "kv_heads": "num_global_key_value_heads",
    "rotary_fraction": "global_rotary_percent",
}
_FULL_BASE, _SLIDING_BASE = "full_attention_rope_base", "sliding_window_rope_base"


def _attention(
    args: Config, fields: Fields, own: Config, windows: list[int], bases: tuple[float, float]
) -> Fields:
    require_unstretched(fields)
    full: Fields = {name: setting(args, own[name], int) for name in ("head_size", "kv_heads")}
    full |= {"rotary_fraction": setting(args, own["rotary_fraction"], float), "rope_theta": bases[1]}
    sliding = fields | {"window": max(windows), "rope_theta": bases[0]}
    return sharing.by_kind(list(map(bool, windows)), args, full, sliding)


def _write_attention(structure: Structure, own: Config) -> dict[str, Any]:
    full = {field: of_both_kinds(structure, name)[0] for name, field in own.items()}
    return {
        **UNSTRETCHED,
        **full,
        "kv_channels": of_both_kinds(structure, "head_size")[1],
        "num_query_groups": of_both_kinds(structure, "kv_heads")[1],
        "group_query_attention": True,
        "rotary_percent": 1.0,
        "softmax_scale": 1.0,
        sharing.SAME: any(structure.each("values_are_keys")),
    }


def _read_dense(args: Config, fields: Fields) -> Fields:
    if args.get("softmax_scale") not in (None, 1) or (
        fields["layer_input_size"] and fields["activation"] != "gelu_new"
    ):
        raise ReloomError("The run has a softmax_scale or an activation that Gemma 4 has no counterpart for.")
    windows = [in_layer(fields, layer).get("window", 0) for layer in range(fields["layers"])]
    bases = setting(args, _SLIDING_BASE, float), setting(args, _FULL_BASE, float)
    borrowing = sharing.read_borrowing(args, fields, list(map(bool, windows)))
    return _attention(args, fields, _DENSE, windows, bases) | borrowing


def _write_dense(structure: Structure) -> dict[str, Any]:
    bases = dict(zip((_FULL_BASE, _SLIDING_BASE), of_both_kinds(structure, "rope_theta"), strict=True))
    return _write_attention(structure, _DENSE) | bases | sharing.write_borrowing(structure)


def _read_sparse(args: Config, fields: Fields) -> Fields:
    if args.get("softmax_scale") != 1 or "experts" not in fields:
        raise ReloomError("The run should have experts and a softmax_scale of 1, as Gemma 4 has.")
    slides, window = (
        gemma.sliding_layers(args.get(gemma.PATTERN), fields["layers"]),
        setting(args, "window_size", int),
    )
    found = _attention(args, fields, _SPARSE, [window * slid for slid in slides], two_rotary_bases(args))
    return found | {"value_norm_eps": fields["norm_eps"]}


def _write_sparse(structure: Structure) -> dict[str, Any]:
    return _write_attention(structure, _SPARSE) | gemma.write_windows(structure)


_FIXED = {"mixer": SharingAttention, "qk_norm": True, "scaled_attention": False, "output_norms": True}
_BY_WINDOW = Renaming(attention_by_window=("self_attention_global", "self_attention_sliding"))
_CAP = Key("final_logit_softcapping", "logit_cap", default=0.0, null=0.0)
_DENSE_KEYS = (*_DENSE.values(), _FULL_BASE, _SLIDING_BASE, sharing.BORROWING, sharing.WIDE)

DENSE = Provider(
    classes=["gemma.gemma4_provider.Gemma4DenseProvider", "gemma.gemma4_config.Gemma4DenseModelConfig"],
    fixed=_FIXED | {"feed": ClosingMlp, "value_norm_eps": 1e-6},
    settings=[
        gemma.ACTIVATION,
        Key("per_layer_embed_dim", "layer_input_size", default=0),
        Key("per_layer_embed_vocab_size", "layer_input_tokens", default=0),
        Key("scale_embeddings_by_hidden_size", "scaled_embedding", default=True),
        Derived((*_DENSE_KEYS, sharing.SAME, "softmax_scale"), _read_dense, _write_dense),
        _CAP,
    ],
    renaming=_BY_WINDOW,
    only_for=["value_norm_eps"],
    lacks=["--pp"],
    numbers_layers=True,
)

_SPARSE_KEYS = (*_SPARSE.values(), gemma.PATTERN, "window_size", "rotary_base")

SPARSE = Provider(
    classes=["gemma.gemma4_provider.Gemma4ModelProvider", "gemma.gemma4_config.Gemma4ModelConfig"],
    specs=["gemma.modeling_gemma4.gemma4_block_spec", "gemma.gemma4_builder.gemma4_moe_layer_spec"],
    # Its router makes the chosen experts' weights add up to one, whatever they were.
    fixed=_FIXED
    | {"feed": ClosingExperts, "scaled_embedding": True, "router_normalised": True, "router_scale": 1.0},
    settings=[
        gemma.ACTIVATION,
        Derived((*_SPARSE_KEYS, sharing.SAME, "softmax_scale"), _read_sparse, _write_sparse),
        _CAP,
    ],
    renaming=_BY_WINDOW,
    only_for=["value_norm_eps"],
    numbers_layers=True,
)


def _write_beside_towers(structure: Structure) -> dict[str, Any]:
    """Its text_config is read for the projections' size, the filler and the mask alone."""
    text = config_class("gemma4", "Gemma4TextConfig") | {"hidden_size": structure["hidden_size"]}
    audio = structure["vision_links"][AUDIO]
    return {
        "text_config": text | BESIDE_TOWERS.write(structure),
        AUDIO: audio and config_class("gemma4", "Gemma4AudioConfig") | audio,
    }


_TOWERS = [
    tower_row("gemma4", "gemma4", "Gemma4VisionConfig"),
    Derived(
        ("text_config", "vision_soft_tokens_per_image"),
        lambda args, fields: BESIDE_TOWERS.read(section(args, "text_config"), fields),
        _write_beside_towers,
    ),
]


def _with_towers(text: Provider, provider: str, config: str) -> Provider:
    return replace(
        text,
        classes=[f"gemma_vl.gemma4_vl_provider.{provider}", f"gemma_vl.gemma4_vl_config.{config}"],
        fixed={**text.fixed, "vision": "gemma4"},
        settings=[*text.settings, *_TOWERS],
        tower=[Rule("", VISION)],
        renaming=replace(_BY_WINDOW, prefix=LANGUAGE_MODEL),
    )


DENSE_WITH_TOWERS = _with_towers(DENSE, "Gemma4DenseVLProvider", "Gemma4DenseVLModelConfig")
SPARSE_WITH_TOWERS = _with_towers(SPARSE, "Gemma4VLModelProvider", "Gemma4VLModelConfig")
