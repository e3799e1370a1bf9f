"""Reads a vision tower's settings, which Hugging Face and Megatron-Bridge both keep in transformers' keys."""

from typing import Any

from reloom.errors import ReloomError
from reloom.model.config import Config, Fields, setting
from reloom.model.structure import MAX_LAYERS
from reloom.model.vision import TOWERS
from reloom.model.vision_tensors import AUDIO

_LAYER_LISTS = ("vision_feature_layer", "fullatt_block_indexes", "deepstack_visual_indexes")


def section(config: Config, key: str) -> Config:
    inner = config.get(key) or {}
    if not isinstance(inner, dict):
        raise ReloomError(f"The setting {key} must be a mapping.")
    return inner


def vision_settings(tower: str, config: Config) -> Fields:
    inner, usual = section(config, "vision_config"), TOWERS[tower].rope_theta
    own = _tower_keys(inner, TOWERS[tower].config)
    theta = setting({**inner, **section(inner, "rope_parameters")}, "rope_theta", float, usual)
    if theta != usual:
        own["rope_theta"] = theta
    if TOWERS[tower].always_has_audio:
        config = {**config, AUDIO: section(config, AUDIO)}
    links = {key: _value(config, key, default) for key, default in TOWERS[tower].links.items()}
    return {"vision": tower, "vision_config": own, "vision_links": links}


def _tower_keys(config: Config, defaults: Config) -> dict[str, Any]:
    own = {key: _value(config, key, default) for key, default in defaults.items() if not callable(default)}
    if (depth := own.get("depth") or own["num_hidden_layers"]) > MAX_LAYERS:
        raise ReloomError(f"A tower has {depth:,} layers; the limit is {MAX_LAYERS:,}.")
    own |= {
        key: _by_layer(config, key, usual(depth), depth) for key, usual in defaults.items() if callable(usual)
    }
    if (blocks := sum(own.get("depths", ()))) > MAX_LAYERS:
        raise ReloomError(f"A tower has {blocks:,} blocks; the limit is {MAX_LAYERS:,}.")
    return own


def _by_layer(config: Config, key: str, usual: list[Any], layers: int) -> list[Any]:
    listed = config.get(key) or usual
    if not isinstance(listed, list | tuple) or len(listed) != layers:
        raise ReloomError(f"A tower's {key} must have an entry for each of its {layers} layers.")
    return [setting({key: entry}, key, type(usual[0]), 0 if entry == 0 else None) for entry in listed]


def _value(config: Config, key: str, default: Any) -> Any:
    if key == AUDIO:
        return None if config.get(key) is None else _tower_keys(section(config, key), default)
    value = default if config.get(key) is None else config[key]
    listed = list(value) if isinstance(value, list | tuple) else [value]
    if key in _LAYER_LISTS:
        if len(listed) > MAX_LAYERS or not all(type(layer) is int for layer in listed):
            raise ReloomError(f"The setting {key} must list layers of the vision tower.")
        return value if type(value) is type(default) is int else listed
    if isinstance(default, list):
        if len(listed) != len(default):
            raise ReloomError(f"The setting {key} must list {len(default)} sizes.")
        return [setting({key: size}, key, int) for size in listed]
    if type(default) is float and default < 0 and type(value) in (int, float) and value < 0:
        return -setting({key: -value}, key, float)
    return setting({key: value}, key, type(default), 0 if "_token_i" in key or default == 0 else None)
