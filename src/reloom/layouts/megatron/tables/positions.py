"""Learned and rotary positions, and the ways in which Megatron stretches the latter."""

import math
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.tables.base import is_on
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.rope import yarn_attention_factor, yarn_magnitude
from reloom.model.structure import Structure

# Megatron's defaults. Its flags cannot change those of llama3, but Megatron-Bridge's config can.
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
_ROUNDS = "yarn_correction_range_round_to_int"


def _read(args: Config, fields: Fields) -> Fields:
    kind = setting(args, "position_embedding_type", str, "learned_absolute")
    is_learned = kind == "learned_absolute" and not is_on(args, "use_rotary_position_embeddings")
    if is_learned or fields["kind"] == "encoder":
        return {"positions": "learned"}
    if kind == "none":
        return {"positions": "none"}
    if kind not in ("rope", "yarn", "learned_absolute"):
        raise ReloomError(
            f"The run's position_embedding_type is {kind}, which reloom has no counterpart for."
        )
    found = {
        "positions": "rotary",
        "rope_theta": setting(args, "rotary_base", float, 10000.0),
        "rotary_fraction": setting(args, "rotary_percent", float, 1.0),
    }
    if is_on(args, "multi_latent_attention"):
        return found | _latent_scaling(args)
    return found | {"rope_scaling": _yarn(args, "yarn_") if kind == "yarn" else _scaling(args)}


def _scaling(args: Config) -> dict[str, Any] | None:
    linear = setting(args, "rotary_seq_len_interpolation_factor", float, 1.0)
    if not is_on(args, "use_rope_scaling"):
        return {"rope_type": "linear", "factor": linear} if linear != 1 else None
    if linear != 1:
        raise ReloomError(
            "The run has both llama3 and linear rope scaling, which reloom has no counterpart for."
        )
    factor = setting(args, "rope_scaling_factor", float, 8.0)
    return {"rope_type": "llama3", "factor": factor, **_with_defaults(args, LLAMA3)}


def _latent_scaling(args: Config) -> Fields:
    kind, factor = setting(args, "rope_type", str, "yarn"), setting(args, "rotary_scaling_factor", float, 1.0)
    if kind == "yarn":
        return {"rope_scaling": _yarn(args, ""), "rotary_fraction": 1.0}
    if kind != "rope":
        raise ReloomError(f"The run's rope_type is {kind}, which reloom has no counterpart for.")
    if yarn_magnitude(factor, all_dims := setting(args, "mscale_all_dim", float, 0.0)) != 1:
        raise ReloomError(
            f"The run has rope_type rope with rotary_scaling_factor {factor} and mscale_all_dim {all_dims}. "
            "Megatron then scales the softmax without scaling positions, which reloom has no counterpart for."
        )
    return {}


def _yarn(args: Config, prefix: str) -> dict[str, Any] | None:
    """Outside latent attention, YaRN's constants have names with `prefix`."""
    factor = setting(args, "rotary_scaling_factor", float, 1.0)
    mscale, all_dims = setting(args, "mscale", float, 1.0), setting(args, "mscale_all_dim", float, 0.0)
    is_usual = prefix and (mscale, all_dims) == (1, 0)
    scaling = {"rope_type": "yarn", "factor": factor} | (
        {} if is_usual else {"mscale": mscale, "mscale_all_dim": all_dims}
    )
    scaling |= _with_defaults(args, _YARN, prefix)
    if not is_usual and not (mscale and all_dims):  # transformers then ignores both
        scaling["attention_factor"] = yarn_magnitude(factor, mscale) / yarn_magnitude(factor, all_dims)
    if prefix and not setting(args, _ROUNDS, bool, True):
        scaling["truncate"] = False
    return scaling if factor != 1 else None


def _with_defaults(args: Config, defaults: Config, prefix: str = "") -> Fields:
    return {name: setting(args, prefix + name, type(default), default) for name, default in defaults.items()}


def _write(structure: Structure) -> dict[str, Any]:
    if structure["positions"] != "rotary":
        return {"position_embedding_type": "none" if structure["positions"] == "none" else "learned_absolute"}
    args: dict[str, Any] = {
        "position_embedding_type": "rope",
        "rotary_base": int(structure["rope_theta"]),
        "rotary_percent": structure["rotary_fraction"],
    }
    scaling = structure["rope_scaling"] or {"rope_type": None}
    if structure.has(LatentAttention):
        if scaling["rope_type"] != "yarn":
            return args | {"rope_type": "rope", "apply_rope_fusion": False}
        length = "original_max_position_embeddings"
        unusual = {length: scaling[length]} if scaling[length] != _YARN[length] else {}
        return args | {"rope_type": "yarn"} | _yarn_magnitudes(scaling) | unusual
    match scaling["rope_type"]:
        case "llama3":
            return args | {"use_rope_scaling": True, "rope_scaling_factor": float(scaling["factor"])}
        case "linear":
            return args | {"rotary_seq_len_interpolation_factor": int(scaling["factor"])}
        case "yarn":
            args |= {"position_embedding_type": "yarn", _ROUNDS: bool(scaling.get("truncate", True))}
            args |= {f"yarn_{name}": type(usual)(scaling.get(name) or usual) for name, usual in _YARN.items()}
            return args | _yarn_magnitudes(scaling)
    return args


def _yarn_magnitudes(scaling: Config) -> dict[str, Any]:
    factor, all_dims = float(scaling["factor"]), float(scaling.get("mscale_all_dim") or 0)
    mscale = float(scaling.get("mscale") or 1)
    # Megatron has no attention_factor; it always takes the ratio of the two magnitudes.
    magnitude = yarn_attention_factor(scaling) * yarn_magnitude(factor, all_dims)
    if factor > 1 and not math.isclose(magnitude, yarn_magnitude(factor, mscale), rel_tol=1e-13):
        mscale = round((magnitude - 1) / (0.1 * math.log(factor)), 13)
    return {"rotary_scaling_factor": factor, "mscale": mscale, "mscale_all_dim": all_dims}


POSITIONS = Derived(
    (
        "position_embedding_type",
        "use_rotary_position_embeddings",
        "rotary_base",
        "rotary_percent",
        "rotary_seq_len_interpolation_factor",
        "use_rope_scaling",
        "rope_scaling_factor",
        "rope_type",
        "rotary_scaling_factor",
        "mscale",
        "mscale_all_dim",
        _ROUNDS,
        *LLAMA3,
        *_YARN,
        *(f"yarn_{name}" for name in _YARN),
    ),
    _read,
    _write,
)
