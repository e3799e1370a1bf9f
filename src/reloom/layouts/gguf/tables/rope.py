"""Rotary positions. llama.cpp takes some kinds of scaling as keys, and others as small tensors of divisors."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from reloom.errors import ReloomError
from reloom.layouts.gguf.architecture import HINT, Architecture
from reloom.layouts.gguf.forms import regrouped
from reloom.model.config import Config, Derived, Fields, Key, Setting, only_written, setting
from reloom.model.rope import yarn_attention_factor, yarn_magnitude
from reloom.model.structure import Structure
from reloom.tensor.dtypes import FLOAT32, Array

BASE, LOCAL_BASE, ROTATED = "rope.freq_base", "rope.freq_base_swa", "rope.dimension_count"
DIVISORS, LONG, SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
TENSORS = (DIVISORS, LONG, SHORT)
SECTIONS = "rope.dimension_sections"

_KIND, _FACTOR, _MAGNITUDE = "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"
_LENGTH, _LOG_MULTIPLIER = "rope.scaling.original_context_length", "rope.scaling.yarn_log_multiplier"
_ORIGINAL = "original_max_position_embeddings"
_STATED = HINT + "rope_scaling"

# llama.cpp rotates neighbours in these, where transformers rotates the two halves of a head together.
_PAIRED = [regrouped(0, lambda rows, structure: (rows // (size := structure["head_size"]), 2, size // 2, 1))]
PAIRED = {"attn_q": _PAIRED, "attn_k": _PAIRED}

THETA = Key(BASE, "rope_theta", default=10000.0)
WHOLE = only_written(lambda structure: {ROTATED: structure["head_size"]})


def rotated_pairs(settings: Config) -> int:
    return int(settings["head_size"] * settings.get("rotary_fraction", 1.0)) // 2


def _read_fraction(config: Config, fields: Fields) -> Fields:
    return {
        "rotary_fraction": setting(config, ROTATED, int, fields["head_size"]) / (fields["head_size"] or 1)
    }


PARTIAL = Derived(
    (ROTATED,),
    _read_fraction,
    lambda structure: {ROTATED: int(structure["head_size"] * structure["rotary_fraction"])},
)


def _read_sections(config: Config, fields: Fields) -> Fields:
    sections = config.get(SECTIONS)
    if (
        not isinstance(sections, list)
        or len(sections) != 4
        or any(type(size) is not int for size in sections)
    ):
        raise ReloomError(f"The key {SECTIONS} must hold four whole numbers.")
    return {"position_sections": tuple(sections[:3])}


def _write_sections(structure: Structure) -> dict[str, Any]:
    """Without images, any sections do that rotate every pair."""
    pairs = rotated_pairs(structure.settings)
    sections = (
        structure["position_sections"]
        if structure["vision"]
        else [len(range(first, pairs, 3)) for first in range(3)]
    )
    return {SECTIONS: np.array([*[*sections, 0, 0][:3], 0], np.int32)}


IN_SECTIONS = Derived((SECTIONS,), _read_sections, _write_sections)


def scaling(*with_tensors: str, is_latent: bool = False) -> Setting:
    """Every architecture has linear scaling and YaRN. `with_tensors` are the further kinds that this one has."""

    def read(config: Config, fields: Fields) -> Fields:
        if DIVISORS in config or LONG in config:
            return {"rope_scaling": _from_tensors(config, fields)}
        kind, factor = setting(config, _KIND, str, "linear"), setting(config, _FACTOR, float, 0.0)
        factor = factor or setting(config, "rope.scale_linear", float, 0.0) or 1.0
        if kind == "yarn":
            return {"rope_scaling": _read_yarn(config, fields, factor, is_latent)}
        return {
            "rope_scaling": {"rope_type": kind, "factor": factor}
            if kind == "linear" and factor != 1
            else None
        }

    def write(structure: Structure) -> dict[str, Any]:
        own: Config = next(filter(None, structure.each("rope_scaling")), {"rope_type": None})
        if own["rope_type"] in with_tensors:
            return _with_tensors(own, structure.settings) | {_STATED: json.dumps(own)}
        if own["rope_type"] not in ("linear", "yarn"):
            return {}
        keys = {_KIND: own["rope_type"], _FACTOR: float(own["factor"])}
        return keys | (_write_yarn(own, is_latent) if own["rope_type"] == "yarn" else {})

    return Derived((_KIND,), read, write)


def _read_yarn(config: Config, fields: Fields, factor: float, is_latent: bool) -> dict[str, Any]:
    length = setting(config, _LENGTH, int, 0) or fields["max_positions"]
    found = {"rope_type": "yarn", "factor": factor, _ORIGINAL: length}
    extra = setting(config, _MAGNITUDE, float, 1.0)
    if is_latent and (all_dims := float(f"{10 * setting(config, _LOG_MULTIPLIER, float, 0.0):.6g}")):
        return found | {"mscale": all_dims, "mscale_all_dim": all_dims}
    if is_latent:  # llama.cpp then scales the softmax too.
        return found | {"attention_factor": yarn_magnitude(factor, 1.0), "mscale_all_dim": 1.0}
    return found | ({} if extra == 1 else {"attention_factor": extra * yarn_magnitude(factor, 1.0)})


def _write_yarn(own: Config, is_latent: bool) -> dict[str, Any]:
    if is_latent:
        return {_LENGTH: own[_ORIGINAL], _LOG_MULTIPLIER: 0.1 * (own.get("mscale_all_dim") or 0)}
    extra = yarn_attention_factor(own) / yarn_magnitude(own["factor"], 1.0)
    return {_LENGTH: own[_ORIGINAL]} | ({} if extra == 1 else {_MAGNITUDE: extra})


def _with_tensors(own: Config, fields: Config) -> dict[str, Any]:
    pairs, length = rotated_pairs(fields), setting(own, _ORIGINAL, int)
    if own["rope_type"] == "llama3":
        low, high = (setting(own, f"{end}_freq_factor", float) for end in ("low", "high"))
        with np.errstate(all="ignore"):
            turns = length * fields["rope_theta"] ** -(np.arange(pairs) / pairs) / (2 * math.pi)
            kept = np.nan_to_num((turns - low) / (high - low)).clip(0, 1)
        return {DIVISORS: (1 / ((1 - kept) / setting(own, "factor", float) + kept)).astype(FLOAT32)}
    factor = max(setting(own, "factor", float, fields["max_positions"] / length), 1.0)
    usual = math.sqrt(1 + math.log(factor) / math.log(max(length, 2)))
    keys = {_LENGTH: length, _MAGNITUDE: setting(own, "attention_factor", float, usual)}
    return keys | {LONG: _divisors(own, "long_factor", pairs), SHORT: _divisors(own, "short_factor", pairs)}


def _divisors(own: Config, key: str, pairs: int) -> Array:
    if not isinstance(values := own.get(key), list) or len(values) != pairs:
        raise ReloomError(f"The {key} of rope_scaling must list {pairs} numbers.")
    return np.array([setting({key: value}, key, float) for value in values], FLOAT32)


def _from_tensors(config: Config, fields: Fields) -> Config:
    """Divisors do not say which settings made them, so the likely ones are tried."""
    is_whole = len(config.get(DIVISORS) or config.get(LONG) or ()) == rotated_pairs(fields)
    for own in _candidates(config, fields) if is_whole else ():
        with suppress(ReloomError):
            if all(_is_close(config.get(key), value) for key, value in _with_tensors(own, fields).items()):
                return own
    raise ReloomError(
        "The file's rotary divisors are not those of Llama 3 or of LongRoPE. Give the model's config with --config."
    )


def _candidates(config: Config, fields: Fields) -> Iterator[Config]:
    with suppress(ValueError, RecursionError):
        match json.loads(setting(config, _STATED, str, "")):
            case {"rope_type": "llama3" | "longrope"} as stated:
                yield dict(stated)
    if isinstance(divisors := config.get(DIVISORS), list):
        published = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 8192}
        yield {"rope_type": "llama3", "factor": max(divisors, default=1.0), **published}
    factors = {"long_factor": config.get(LONG), "short_factor": config.get(SHORT)}
    found = {"rope_type": "longrope", _ORIGINAL: config.get(_LENGTH, fields["max_positions"]), **factors}
    yield found
    yield found | {"attention_factor": config.get(_MAGNITUDE)}


def _is_close(found: Any, wanted: Any) -> bool:
    is_numbers = np.shape(found) == np.shape(wanted) and np.asarray(found).dtype.kind in "fi"
    return is_numbers and np.allclose(found, wanted, rtol=1e-5, atol=0)


def with_deep_stack(text: Architecture, name: str, family: str) -> Architecture:
    """Gives Qwen3-VL's form of an architecture, whose first layers also take in what the tower's layers saw."""

    def write(structure: Structure) -> dict[str, Any]:
        return {
            "n_deepstack_layers": len((structure["vision_config"] or {}).get("deepstack_visual_indexes", ()))
        }

    settings = [*text.settings, IN_SECTIONS, only_written(write)]
    return replace(text, name=name, families=[family, *text.families], settings=settings)
