"""Reads a vision tower's settings, which Hugging Face and Megatron-Bridge both keep in transformers' keys."""

from typing import Any

from reloom.errors import ReloomError
from reloom.model.config import Config, Fields, setting
from reloom.model.structure import MAX_LAYERS
from reloom.model.vision import TOWERS

_ROPE_THETA = 10000.0  # of every tower that rotates
_LAYER_LISTS = ("vision_feature_layer", "fullatt_block_indexes", "deepstack_visual_indexes")


def section(config: Config, key: str) -> Config:
    inner = config.get(key) or {}
    if not isinstance(inner, dict):
        raise ReloomError(f"The setting {key} must be a mapping.")
    return inner


def vision_settings(tower: str, config: Config) -> Fields:
    inner = section(config, "vision_config")
    own = {key: _value(inner, key, default) for key, default in TOWERS[tower].config.items()}
    if (depth := own.get("depth") or own["num_hidden_layers"]) > MAX_LAYERS:
        raise ReloomError(f"The vision tower has {depth:,} layers; the limit is {MAX_LAYERS:,}.")
    theta = setting({**inner, **section(inner, "rope_parameters")}, "rope_theta", float, _ROPE_THETA)
    if theta != _ROPE_THETA:
        own["rope_theta"] = theta
    links = {key: _value(config, key, default) for key, default in TOWERS[tower].links.items()}
    return {"vision": tower, "vision_config": own, "vision_links": links}


def _value(config: Config, key: str, default: Any) -> Any:
    value = default if config.get(key) is None else config[key]
    if key not in _LAYER_LISTS:
        return setting({key: value}, key, type(default), 0 if "_token_i" in key else None)
    layers = list(value) if isinstance(value, list | tuple) else [value]
    if len(layers) > MAX_LAYERS or not all(type(layer) is int for layer in layers):
        raise ReloomError(f"The setting {key} must list layers of the vision tower.")
    return value if type(value) is type(default) is int else layers
