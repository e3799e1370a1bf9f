"""Rotary position settings, which transformers 4 and 5 spell differently."""

import math
from collections.abc import Mapping
from typing import Any


def with_flat_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gives `config` with `rope_parameters` spelt as transformers 4 does, which transformers 5 reads too."""
    flat = dict(config)
    nested = flat.get("rope_scaling") or flat.get("rope_parameters")
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        return flat
    flat.pop("rope_parameters", None)
    scaling = dict(nested)
    for key in ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"):
        if key in scaling:
            flat[key] = scaling.pop(key)
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    flat["rope_scaling"] = None if kind in ("default", "mrope") else scaling | {"rope_type": kind}
    return flat


def with_nested_sections(config: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes the one change of `with_flat_rope` that only a table can read, in the config's text too."""
    nested = {
        key: with_nested_sections(v) if key == "text_config" and type(v) is dict else v
        for key, v in config.items()
    }
    sections = {key: nested.pop(key) for key in ("mrope_section", "mrope_interleaved") if key in nested}
    if sections and isinstance(scaling := nested.get("rope_scaling") or {"rope_type": "default"}, dict):
        nested["rope_scaling"] = scaling | sections
    return nested


def with_yarn_type(config: dict[str, Any]) -> dict[str, Any]:
    """DeepSeek's code and serving engines find YaRN under `type`."""
    match config.get("rope_scaling"):
        case {"rope_type": "yarn"}:
            return config | {"rope_scaling": config["rope_scaling"] | {"type": "yarn"}}
    return config


def with_rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """Adds transformers 5's spelling. For a family that was published so, mlx-lm reads no other."""
    config = with_yarn_type(config)
    beside = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return config | {"rope_parameters": (config.get("rope_scaling") or {"rope_type": "default"}) | beside}


def yarn_magnitude(factor: float, mscale: float) -> float:
    return 1.0 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def yarn_attention_factor(scaling: Mapping[str, Any]) -> float:
    """Gives what transformers multiplies the rotation by."""
    factor, mscale, all_dims = scaling["factor"], scaling.get("mscale"), scaling.get("mscale_all_dim")
    if scaling.get("attention_factor") is not None:
        return float(scaling["attention_factor"])
    if mscale and all_dims:
        return yarn_magnitude(factor, mscale) / yarn_magnitude(factor, all_dims)
    return yarn_magnitude(factor, 1.0)


def effective_scaling(scaling: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Gives one spelling for all `rope_scaling` values that compute the same."""
    if scaling is None:
        return None
    kind = scaling["rope_type"]
    if kind == "linear":
        # Latent attention scales its softmax by mscale_all_dim under any type of scaling.
        return {key: scaling[key] for key in ("rope_type", "factor", "mscale_all_dim") if scaling.get(key)}
    if kind == "yarn":
        return {
            "rope_type": kind,
            "factor": scaling["factor"],
            "original_max_position_embeddings": scaling["original_max_position_embeddings"],
            "beta_fast": scaling.get("beta_fast") or 32,
            "beta_slow": scaling.get("beta_slow") or 1,
            "attention_factor": yarn_attention_factor(scaling),
            "mscale_all_dim": scaling.get("mscale_all_dim") or 0,
            "truncate": scaling.get("truncate", True),
        }
    return {key: value for key, value in scaling.items() if key != "type"}
