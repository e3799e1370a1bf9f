"""OLMo-core's rope and its four kinds of scaling, read and written."""

import math
from typing import Any

from reloom.errors import Unmapped
from reloom.layouts.olmo_core.sections import CLASS, Keys, Section
from reloom.model.blocks.attention import Attention
from reloom.model.config import Config, Fields, setting

ROPE = Keys("nn.rope.RoPEConfig", "name theta no_global_rope scaling partial_rotary_factor", "full_precision")
_UNSCALED = {"attention_rescale_factor": (1,)}
NEW_BASE = Keys("nn.rope.ABFRoPEScalingConfig", "new_theta", usual=_UNSCALED)
LINEAR = Keys("nn.rope.PIRoPEScalingConfig", "factor", usual=_UNSCALED)
STEPWISE = Keys(
    "nn.rope.StepwiseRoPEScalingConfig",
    "factor low_freq_proportion high_freq_proportion old_context_len",
    usual=_UNSCALED,
)
# Earlier releases saved the last key, and YaRN never used it.
YARN = Keys(
    "nn.rope.YaRNRoPEScalingConfig", "factor beta_fast beta_slow old_context_len", "attention_rescale_factor"
)

_LENGTH = "original_max_position_embeddings"
_INTERLEAVED = {"default": False, "fused": False, "complex": True}


def read(attention: Section, head_size: int, has_window: bool) -> Fields:
    if "rope" not in attention:
        return {"rotated": False}
    rope = attention.inner("rope").held_to(ROPE)
    if rope.get("no_global_rope", bool, False) and not has_window:
        return {"rotated": False}
    fields = {
        "rotated": True,
        "rope_theta": rope.positive("theta", float, 500000.0),
        "rope_scaling": None,
        "rope_interleaved": rope.choice("name", _INTERLEAVED, "default"),
        "rotary_fraction": rope.positive("partial_rotary_factor", float, 1.0),
    }
    if "scaling" in rope:
        if fields["rope_interleaved"]:  # OLMo-core builds no such rope.
            raise rope.refusal("scaling")
        fields |= _read_scaling(rope.inner("scaling"))
    _require_same_ramp(fields, int(head_size * fields["rotary_fraction"]))
    return fields


def _read_scaling(scaling: Section) -> Fields:
    length = scaling.positive("old_context_len", int, 8192)
    match scaling.class_name:
        case "ABFRoPEScalingConfig":
            return {"rope_theta": scaling.held_to(NEW_BASE).positive("new_theta", float, 8e6)}
        case "PIRoPEScalingConfig":
            found = {"rope_type": "linear", "factor": scaling.held_to(LINEAR).positive("factor", float, 2.0)}
        case "StepwiseRoPEScalingConfig":
            if (low := scaling.held_to(STEPWISE).get("low_freq_proportion", float, 0.0)) >= 1:
                raise scaling.refusal("low_freq_proportion")
            found = {
                "rope_type": "llama3",
                "factor": scaling.positive("factor", float, 32.0),
                "low_freq_factor": 1 / (1 - low),
                "high_freq_factor": 1 / scaling.positive("high_freq_proportion", float, 0.25),
                _LENGTH: length,
            }
        case "YaRNRoPEScalingConfig":
            factor = scaling.held_to(YARN).positive("factor", float, 8.0)
            found = {
                "rope_type": "yarn",
                "factor": factor,
                "beta_fast": scaling.positive("beta_fast", float, 32.0),
                "beta_slow": scaling.positive("beta_slow", float, 1.0),
                "attention_factor": 0.1 * math.log(factor) + 1,
                _LENGTH: length,
            }
        case _:
            raise scaling.refusal(CLASS)
    return {"rope_scaling": found}


def _require_same_ramp(fields: Fields, size: int) -> None:
    """OLMo-core ends YaRN's blend at the last frequency, and transformers may go past it."""
    scaling, theta = fields["rope_scaling"], fields["rope_theta"]
    if not scaling or scaling["rope_type"] != "yarn":
        return
    turns = scaling[_LENGTH] / (2 * math.pi * scaling["beta_slow"])
    if theta <= 1 or math.ceil(size * math.log(turns) / (2 * math.log(theta))) > size // 2 - 1:
        raise Unmapped(
            f"YaRN from {scaling[_LENGTH]:,} positions at a base of {theta:g} blends past the slowest of a head's "
            f"{size // 2} frequencies, where OLMo-core and transformers rotate differently."
        )


def written(attention: Attention) -> dict[str, Any] | None:
    """Gives the nearest that OLMo-core has. Its base and YaRN's betas are whole numbers."""
    if not attention.rotated:
        return None
    rope = attention.rope
    return ROPE.written(
        name="complex" if rope.interleaved else "default",
        theta=round(rope.theta),
        scaling=_written_scaling(rope.scaling) if rope.scaling and not rope.interleaved else None,
        partial_rotary_factor=None if rope.fraction == 1 else rope.fraction,
    )


def _written_scaling(scaling: Config) -> dict[str, Any] | None:
    match scaling["rope_type"]:
        case "linear":
            return LINEAR.written(factor=float(scaling["factor"]))
        case "llama3":
            return STEPWISE.written(
                factor=scaling["factor"],
                low_freq_proportion=1 - 1 / setting(scaling, "low_freq_factor", float),
                high_freq_proportion=1 / setting(scaling, "high_freq_factor", float),
                old_context_len=scaling[_LENGTH],
            )
        case "yarn":
            return YARN.written(
                factor=scaling["factor"],
                beta_fast=math.ceil(scaling.get("beta_fast") or 32),
                beta_slow=math.ceil(scaling.get("beta_slow") or 1),
                old_context_len=scaling[_LENGTH],
            )
    return None
