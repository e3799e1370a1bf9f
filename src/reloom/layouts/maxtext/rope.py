"""MaxText's three ropes, and the order of the rows that each rotates."""

from collections.abc import Mapping, Sequence
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.maxtext.flags import Flags
from reloom.model.config import Fields, setting
from reloom.model.layering import per_layer
from reloom.model.rope import effective_scaling
from reloom.model.structure import Structure
from reloom.tensor.lazy import Tensor
from reloom.tensor.regrouped import Regrouped

LLAMA3, YARN, DEFAULT = "llama3.1", "yarn", "default"

_LLAMA3_SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3_SCALING |= {"original_max_position_embeddings": 8192}
_LLAMA3_LENGTH = 131_072
_ROTATED = tuple(
    f"attention.{part}{ending}"
    for part in ("query", "key")
    for ending in (".weight", ".bias", "_norm.weight")
)


def kind_of(flags: Flags) -> str:
    kind = flags["rope_type"].replace("_", ".")  # A log has the name of the enum's member.
    if flags["model_name"].startswith(LLAMA3) or kind.startswith(LLAMA3):
        return LLAMA3
    if kind not in (YARN, DEFAULT):
        raise ReloomError(f"rope_type={kind:.40} is none of {DEFAULT}, {LLAMA3} and {YARN}.")
    return str(kind)


def is_interleaved(flags: Flags) -> bool:
    return kind_of(flags) == LLAMA3 or (kind_of(flags) == YARN and flags["rope_interleave"])


def settings_of(flags: Flags, windows: Sequence[int]) -> Fields:
    kind, theta = kind_of(flags), setting(flags, "rope_max_timescale", float)
    length = setting(flags, "max_target_length", int)
    if kind == LLAMA3 and flags["rope_use_scale"]:
        return {
            "rope_theta": theta,
            "rope_scaling": _LLAMA3_SCALING,
            "max_positions": max(length, _LLAMA3_LENGTH),
        }
    if kind == YARN:
        length = setting(flags, "max_position_embeddings", int)
        return {"rope_theta": theta, "rope_scaling": _yarn(flags), "max_positions": length}
    if kind == LLAMA3:
        return {"rope_theta": theta, "max_positions": length}
    factor, local = flags["rope_linear_scaling_factor"], flags["local_rope_max_timescale"]
    scaling = {"rope_type": "linear", "factor": factor} if factor != 1 else None
    if flags["decoder_block"] == "deepseek" and (magnitude := _softmax_magnitude(flags)):
        scaling = {"rope_type": "linear", "factor": factor, "mscale_all_dim": magnitude}
    is_gemma3 = flags["model_name"].startswith("gemma3")
    return {
        "rope_theta": per_layer(float(local) if window and local > 0 else theta for window in windows),
        "rope_scaling": per_layer(None if window and is_gemma3 else scaling for window in windows),
        "max_positions": length,
    }


def _softmax_magnitude(flags: Flags) -> float:
    """Latent attention scales its scores by this under any rope, once the context is longer than at first."""
    is_longer = flags["max_position_embeddings"] > flags["original_max_position_embeddings"]
    return float(flags["mscale"]) if is_longer and flags["rope_factor"] > 1 else 0.0


def _yarn(flags: Flags) -> dict[str, Any] | None:
    if setting(flags, "rope_factor", int) == 1:
        return None
    scaling = {"rope_type": YARN, "factor": float(flags["rope_factor"]), "truncate": flags["rope_truncate"]}
    scaling |= {key: setting(flags, key, int) for key in ("original_max_position_embeddings",)}
    scaling |= {key: setting(flags, key, float) for key in ("beta_fast", "beta_slow")}
    magnitude = _softmax_magnitude(flags) if flags["decoder_block"] == "deepseek" else 0.0
    if flags["rope_attention_scaling"]:
        return scaling | ({"mscale_all_dim": magnitude} if magnitude else {})
    return scaling | (
        {"mscale": magnitude, "mscale_all_dim": magnitude} if magnitude else {"attention_factor": 1.0}
    )


def flags_for(structure: Structure, block: str) -> dict[str, Any]:
    """MaxText takes whole numbers for these. Reading the flags back shows what rounding them lost."""
    thetas, windows = structure.each("rope_theta"), structure.each("window")
    whole = next((layer for layer, window in enumerate(windows) if not window), 0)
    scaling = effective_scaling(structure.each("rope_scaling")[whole]) or {"rope_type": DEFAULT}
    flags: dict[str, Any] = {"rope_max_timescale": round(thetas[whole])}
    if scaling["rope_type"] == "llama3":
        return flags | {"rope_type": LLAMA3}
    if scaling["rope_type"] == YARN or block == "deepseek":
        return flags | _yarn_flags(structure, scaling, block)
    flags |= {"local_rope_max_timescale": round(thetas[0])} if block == "gemma3" else {}
    is_stated = scaling["rope_type"] == "linear" or block == "gemma3"
    return flags | ({"rope_linear_scaling_factor": float(scaling.get("factor", 1))} if is_stated else {})


def _yarn_flags(structure: Structure, scaling: Mapping[str, Any], block: str) -> dict[str, Any]:
    """Only this rope takes neighbours together without a scaling, so DeepSeek has it even with a factor of one."""
    factor = round(scaling["factor"]) if scaling["rope_type"] == YARN else 1
    original = int(scaling.get("original_max_position_embeddings") or structure["max_positions"])
    return {
        "rope_type": YARN,
        "rope_factor": max(1, factor),
        "original_max_position_embeddings": original,
        "max_position_embeddings": max(structure["max_positions"], original * factor),
        "beta_fast": max(1, round(scaling.get("beta_fast", 32))),
        "beta_slow": max(1, round(scaling.get("beta_slow", 1))),
        "rope_truncate": bool(scaling.get("truncate", True)),
        "rope_attention_scaling": scaling.get("attention_factor", 1) != 1,
        "rope_interleave": block == "deepseek" and "rope_interleave" not in structure.other,
        **({"mscale": float(scaling.get("mscale_all_dim", 0))} if block == "deepseek" else {}),
    }


def reordered(role: str, tensor: Tensor, structure: Structure, flags: Flags, *, into_pairs: bool) -> Tensor:
    """Transformers pairs the two halves of a head. Its latent attention pairs neighbours, as MaxText's does."""
    if not role.endswith(_ROTATED) or not is_interleaved(flags):
        return tensor
    half = structure["head_size"] // 2
    return Regrouped(tensor.shape, tensor.dtype, tensor, 0, (2, half, 1) if into_pairs else (half, 2, 1))
