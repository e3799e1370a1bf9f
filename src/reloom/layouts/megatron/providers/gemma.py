"""The providers of Gemma's text models."""

import math
from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables.windows import of_both_kinds
from reloom.layouts.megatron.providers.base import (
    UNSTRETCHED,
    Provider,
    require_unstretched,
    two_rotary_bases,
)
from reloom.layouts.megatron.tables.attention import WINDOW
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.layering import per_layer
from reloom.model.structure import Structure

PATTERN, _SLIDING, _FULL = "interleaved_attn_pattern", "sliding_attention", "full_attention"


def _write_activation(structure: Structure) -> dict[str, Any]:
    is_tanh = structure["gated"] and structure["activation"] == "gelu_new"
    return {"swiglu": False, "fast_geglu": True} if is_tanh else {}


def _scale_size(size: float, fields: Fields) -> Fields:
    if not math.isclose(size, round(size), rel_tol=1e-6):
        raise ReloomError(
            f"The run divides its attention's scores by the root of {size}, which is not whole."
        )
    return {"attention_scale_size": 0 if round(size) == fields["head_size"] else round(size)}


def _size_of(structure: Structure) -> int:
    return int(structure["attention_scale_size"] or structure["head_size"])


def _read_gemma2(args: Config, fields: Fields) -> Fields:
    window = WINDOW.read({"window_size": args.get("window_size"), "window_attn_skip_freq": 2}, fields)
    return window | _scale_size(setting(args, "query_pre_attn_scalar", float), fields)


def _write_gemma2(structure: Structure) -> dict[str, Any]:
    return {"query_pre_attn_scalar": _size_of(structure), "window_attn_skip_freq": None}


def sliding_layers(pattern: Any, layers: int) -> list[bool]:
    match pattern:
        case [int(local), int(full)] if local >= 0 and full > 0:
            return [layer % (local + full) < local for layer in range(layers)]
        case [str(), *_] if len(pattern) == layers:
            return [kind == _SLIDING for kind in pattern]
    raise ReloomError(f"The run's {PATTERN} is neither two counts nor a kind for each layer.")


def _read_gemma3(args: Config, fields: Fields) -> Fields:
    require_unstretched(fields)
    local, full = two_rotary_bases(args)
    slides, window = sliding_layers(args.get(PATTERN), fields["layers"]), setting(args, "window_size", int)
    factor = setting(args, "rope_scaling_factor", float, 1.0)
    scaling = {"rope_type": "linear", "factor": factor} if factor != 1 else None
    return _scale_size(setting(args, "softmax_scale", float) ** -2, fields) | {
        "window": per_layer(window * slid for slid in slides),
        "rope_theta": per_layer(local if slid else full for slid in slides),
        "rope_scaling": per_layer(None if slid else scaling for slid in slides),
        "rotary_fraction": 1.0,
    }


def write_windows(structure: Structure) -> dict[str, Any]:
    windows, thetas = structure.each("window"), structure.each("rope_theta")
    local, full = windows.index(max(windows)), windows.index(min(windows))
    pattern: list[Any] = [[*windows, 0].index(0), 1]
    if sliding_layers(pattern, len(windows)) != list(map(bool, windows)):
        pattern = [_SLIDING if window else _FULL for window in windows]
    return {
        PATTERN: pattern,
        "window_size": max(windows) or 1,
        "window_attn_skip_freq": None,
        "rotary_base": [thetas[local], thetas[full]],
    }


def _write_gemma3(structure: Structure) -> dict[str, Any]:
    return {
        **UNSTRETCHED,
        **write_windows(structure),
        "rope_scaling_factor": float((of_both_kinds(structure, "rope_scaling")[0] or {}).get("factor", 1)),
        "softmax_scale": _size_of(structure) ** -0.5,
    }


ACTIVATION = Derived((), lambda args, fields: {}, _write_activation)

GEMMA = Provider(
    classes=["gemma.gemma_provider.GemmaModelProvider"],
    fixed={"scaled_embedding": True},
    settings=[ACTIVATION],
    last_release="0.6.2",
)

GEMMA2 = Provider(
    classes=["gemma.gemma2_provider.Gemma2ModelProvider"],
    specs=["gemma.gemma2_provider.gemma2_layer_spec"],
    fixed={"scaled_embedding": True, "output_norms": True, "qk_norm": False},
    settings=[
        ACTIVATION,
        Derived(("query_pre_attn_scalar", "window_size"), _read_gemma2, _write_gemma2),
        Key("attn_logit_softcapping", "attention_cap", default=0.0, null=0.0),
        Key("final_logit_softcapping", "logit_cap", default=0.0, null=0.0),
    ],
    last_release="0.6.2",
)

GEMMA3 = Provider(
    classes=["gemma.gemma3_provider.Gemma3ModelProvider"],
    specs=["gemma.gemma3_provider.gemma3_layer_spec"],
    fixed={"scaled_embedding": True, "output_norms": True},
    settings=[
        ACTIVATION,
        Derived(
            (
                PATTERN,
                "window_size",
                "rotary_base",
                "rope_scaling_factor",
                "softmax_scale",
                "is_vision_language",
            ),
            _read_gemma3,
            _write_gemma3,
        ),
    ],
)
