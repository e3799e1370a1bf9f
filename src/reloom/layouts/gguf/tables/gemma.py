"""Gemma 2, 3 and 4."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reloom.errors import ReloomError
from reloom.families.tables.sharing_attention import BORROWING, SAME, by_kind, read_borrowing
from reloom.families.tables.windows import of_both_kinds
from reloom.layouts.gguf.architecture import HAS, Rescaling
from reloom.layouts.gguf.tables import rope
from reloom.layouts.gguf.tables.mixtures import EXPERTS
from reloom.layouts.gguf.tables.shared import (
    GROUPED_HEADS,
    HEAD_SIZE,
    KEY_SIZE,
    KV_HEADS,
    MAY_TIE,
    MLP_WIDTH,
    PATTERN,
    VALUE_SIZE,
    WIDTH,
    WINDOW,
    decoder,
    each_layer,
    layer_array,
    mlp,
    windows,
)
from reloom.model.blocks.layer_inputs import ClosingExperts, ClosingMlp
from reloom.model.blocks.sharing_attention import SharingAttention
from reloom.model.config import Config, Derived, Fields, Key, Setting, only_with, only_written, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.schema import within
from reloom.model.structure import Structure
from reloom.tensor.dtypes import FLOAT32

_FIXED = {"activation": "gelu_new", "scaled_embedding": True, "output_norms": True}
_NORMS = [Rule("post_attention_norm", "attention.output_norm"), Rule("post_ffw_norm", "mlp.output_norm")]
_OLDER = [MLP_WIDTH, GROUPED_HEADS, *HEAD_SIZE, rope.THETA, rope.scaling()]
_FINAL_CAP = "final_logit_softcapping"


def _scale_size(settings: Config, layers_of_27b: int) -> int:
    """llama.cpp has no key for it, and knows the one published model with another scale by its layers."""
    size: int = settings["hidden_size"] // settings["heads"]
    return size if settings["layers"] == layers_of_27b and size != settings["head_size"] else 0


def _scale(layers_of_27b: int) -> Setting:
    return Derived((), lambda config, fields: {"attention_scale_size": _scale_size(fields, layers_of_27b)})


def _rescaling(layers_of_27b: int, glob: str) -> Callable[[Structure], Rescaling | None]:
    def rescaling(structure: Structure) -> Rescaling | None:
        theirs, own = _scale_size(structure.settings, layers_of_27b), structure["attention_scale_size"]
        factor = ((theirs or structure["head_size"]) / (own or structure["head_size"])) ** 0.5
        return None if factor == 1 else ({"attention_scale_size": theirs}, glob, factor)

    return rescaling


def _cap(key: str, name: str, usual: float) -> Setting:
    """Gemma 2's graph divides by a cap, so it cannot be left out."""
    return Derived(
        (key,),
        lambda config, fields: {name: setting(config, key, float, usual)},
        lambda structure: {key: float(structure[name] or usual)},
    )


GEMMA2 = decoder(
    "gemma2",
    "gemma2",
    [
        *_OLDER,
        windows(2, 4096),
        only_written(lambda structure: {rope.LOCAL_BASE: structure["rope_theta"]}),
        _cap("attn_logit_softcapping", "attention_cap", 50.0),
        _cap(_FINAL_CAP, "logit_cap", 30.0),
        _scale(46),
    ],
    _NORMS,
    {**_FIXED, "tied": True},
    rescaling=_rescaling(46, "*.attention.query.*"),
)


def _read_local_rope(config: Config, fields: Fields) -> Fields:
    local, window = setting(config, rope.LOCAL_BASE, float, 10000.0), fields["window"]
    slides = [window] if isinstance(window, int) else window.values
    return {
        "rope_theta": per_layer(local if slid else fields["rope_theta"] for slid in slides),
        "rope_scaling": per_layer(None if slid else fields["rope_scaling"] for slid in slides),
    }


def _write_local_rope(structure: Structure) -> dict[str, Any]:
    return dict(zip((rope.BASE, rope.LOCAL_BASE), of_both_kinds(structure, "rope_theta"), strict=True))


GEMMA3 = decoder(
    "gemma3",
    "gemma3_text gemma3",
    [
        *_OLDER,
        MAY_TIE,
        windows(6, 0),
        Derived((), _read_local_rope, _write_local_rope),
        Key(_FINAL_CAP, "logit_cap", default=0.0, quiet=True),
        _scale(62),
    ],
    _NORMS,
    {**_FIXED, "qk_norm": True},
    rescaling=_rescaling(62, "*.attention.query_norm.weight"),
)

_BORROWING, _INPUT_SIZE = "attention.shared_kv_layers", "embedding_length_per_layer_input"
_UNROTATED = 1e30  # A pair whose frequency is divided by this stands still.


def _read_layers(config: Config, fields: Fields) -> Fields:
    slides, widths = each_layer(config, PATTERN, fields, bool), each_layer(config, WIDTH, fields)
    divisors = config.get(rope.DIVISORS)
    if all(slides) or not isinstance(divisors, list) or not divisors:
        raise ReloomError(f"A Gemma 4 needs a layer of full attention, and {rope.DIVISORS}.")
    full = {
        "head_size": setting(config, KEY_SIZE, int),
        "rope_theta": setting(config, rope.BASE, float),
        "rotary_fraction": divisors.count(1.0) / len(divisors),
    }
    sliding = {
        "head_size": setting(config, f"{KEY_SIZE}_swa", int),
        "rope_theta": setting(config, rope.LOCAL_BASE, float, 10000.0),
        "window": setting(config, WINDOW, int),
    }
    # The other functions know these two by transformers' keys.
    told = {
        SAME: not config.get(f"{HAS}blk.{slides.index(False)}.attn_v.weight"),
        BORROWING: config.get(_BORROWING),
    }
    found = by_kind(slides, told, full, sliding) | read_borrowing(told, {"ffn_size": widths[0]}, slides)
    if (count := setting(config, _BORROWING, int, 0)) and slides[:-count][-2:] != [True, False]:
        raise ReloomError(
            "llama.cpp borrows keys only from a sliding layer and a full one that come just before."
        )
    found |= {"ffn_size": per_layer(widths), "kv_heads": per_layer(each_layer(config, KV_HEADS, fields))}
    found |= {"value_norm_eps": fields["norm_eps"], "layer_input_tokens": fields["vocab_size"]}
    if not setting(config, "expert_count", int, 0):
        return found | {"feed": ClosingMlp}
    return found | {"feed": ClosingExperts, "shared_expert_size": widths[0], "router_normalised": True}


def _write_layers(structure: Structure) -> dict[str, Any]:
    (size, local_size), each = of_both_kinds(structure, "head_size"), structure.each("window")
    rotated = int(size * of_both_kinds(structure, "rotary_fraction")[0] // 2)
    widths = structure.each("shared_expert_size" if structure["experts"] else "ffn_size")
    keys = {
        WIDTH: layer_array(widths),
        KV_HEADS: layer_array(structure.each("kv_heads")),
        WINDOW: max(each) or structure["max_positions"],
        PATTERN: np.array(each, bool),
        _BORROWING: sum(structure.each("keys_borrowed")),
        rope.DIVISORS: np.where(np.arange(size // 2) < rotated, 1, _UNROTATED).astype(FLOAT32),
    }
    for key in KEY_SIZE, VALUE_SIZE, rope.ROTATED:
        keys |= {key: size, f"{key}_swa": local_size}
    for layer, is_shared in enumerate(structure.each("values_are_keys")):
        keys[f"{HAS}blk.{layer}.attn_v.weight"] = not is_shared
    return keys | _write_local_rope(structure)


_CLOSING = [
    Rule("post_ffw_norm", "output_norm"),
    Rule("inp_gate", "input_gate"),
    Rule("proj", "input_up"),
    Rule("post_norm", "input_norm"),
    Rule("layer_output_scale", "layer_scale"),
]
_EXPERTS = [
    Rule("ffn_gate_inp.scale", "router_input_scale.weight"),
    Rule("ffn_down_exps.scale", "expert_scales.weight"),
    Rule("pre_ffw_norm_2", "norm"),
    Rule("post_ffw_norm_2", "experts_output_norm"),
    Rule("ffn_norm", "shared_norm"),
    *mlp("shared."),
    Rule("post_ffw_norm_1", "shared_output_norm"),
]

GEMMA4 = decoder(
    "gemma4",
    "gemma4_text gemma4",
    [
        MAY_TIE,
        Derived((), _read_layers, _write_layers),
        only_with(ClosingExperts, EXPERTS),
        Key(_INPUT_SIZE, "layer_input_size", default=0),
        Key(_FINAL_CAP, "logit_cap", default=30.0),
    ],
    [*_NORMS, *within("", "mlp.", _CLOSING), *within("", "moe.", [*_EXPERTS, *_CLOSING])],
    {**_FIXED, "mixer": SharingAttention, "qk_norm": True, "scaled_attention": False},
    outside=[
        Rule("per_layer_token_embd", "layer_inputs.words"),
        Rule("per_layer_model_proj", "layer_inputs.projection"),
        Rule("per_layer_proj_norm", "layer_inputs.norm"),
    ],
    unadapted=["per_layer_token_embd", "per_layer_model_proj"],
)

ARCHITECTURES = [GEMMA2, GEMMA3, GEMMA4]
