"""A live Megatron model's settings, as the `args` that a run of it would record."""

import math
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from reloom.layouts.megatron.settings.bridge_reading import model_args
from reloom.layouts.megatron.settings.spellings import args_from_config
from reloom.layouts.megatron.tables.positions import LLAMA3

# What the model is built with beside its config, by the config field that Megatron-Bridge has for it.
_ATTRIBUTES = {
    "seq_length": "max_sequence_length",
    "share_embeddings_and_output_weights": "share_embeddings_and_output_weights",
    "position_embedding_type": "position_embedding_type",
    "rotary_base": "rotary_base",
    "rotary_percent": "rotary_percent",
    "hybrid_layer_pattern": "hybrid_layer_pattern",
}


def live_args(model: Any, text: Any) -> dict[str, Any]:
    """Gives `text` is the language model, if `model` has a tower too."""
    config = getattr(model, "model_config", None) or model.config
    own = {
        name: getattr(text, attribute) for name, attribute in _ATTRIBUTES.items() if hasattr(text, attribute)
    }
    # Bridge's providers and model configs have all that the model is built with.
    if hasattr(config, "provide") or hasattr(config, "transformer"):
        # Their vocabulary may or may not have padding.
        return model_args(_as_saved(config), "The live model") | {"vocab_size": None}
    return args_from_config(own | _stretching(text) | vars(config), config.activation_func.__name__)


def _as_saved(value: Any, depth: int = 0) -> Any:
    """Bridge writes a config to run_config.yaml so."""
    if isinstance(value, partial):
        return _as_saved(value.func)
    if hasattr(value, "model_type") and hasattr(value, "to_dict") and depth:  # one of transformers' configs
        return value.to_dict()
    if is_dataclass(value) and not isinstance(value, type):
        inner = {
            entry.name: _as_saved(getattr(value, entry.name), depth + 1)
            for entry in fields(value)
            if depth < 2
        }
        return {"_target_": type(value).__name__} | {
            name: each for name, each in inner.items() if name[0] != "_"
        }
    return {"_target_": value.__name__} if callable(value) and hasattr(value, "__name__") else value


def _stretching(model: Any) -> dict[str, Any]:
    rope = getattr(model, "rotary_pos_emb", None)
    linear = {"seq_len_interpolation_factor": getattr(rope, "seq_len_interpolation_factor", None)}
    if rope is None or not getattr(model, "rotary_scaling", False):
        return linear
    # The model keeps no factor for llama3's rope, so it is worked out from what became of the slowest frequency.
    plain = model.rotary_base ** (1 / len(rope.inv_freq) - 1)
    turns = LLAMA3["original_max_position_embeddings"] * plain / math.tau
    low, high = LLAMA3["low_freq_factor"], LLAMA3["high_freq_factor"]
    kept = max(0.0, (turns - low) / (high - low))  # the share of it that is not divided
    factor = (1 - kept) / (float(rope.inv_freq[-1]) / plain - kept) if kept < 1 else None
    return linear | {"rope_scaling": True, "rope_scaling_factor": factor and round(factor, 3)}
