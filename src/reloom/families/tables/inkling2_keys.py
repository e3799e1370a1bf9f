"""Inkling 2's keys, several of which were published under other names than transformers has."""

from collections.abc import Mapping
from typing import Any

from reloom.model.config import Config, Fields, agreed, setting
from reloom.model.layering import per_layer

# Each gives transformers' key by the published one, which transformers reads too.
OF_TEXT = {"sconv_kernel_size": "conv_kernel_size", "intermediate_size": "moe_intermediate_size"}
OF_TEXT |= {"model_max_length": "max_position_embeddings", "sliding_window": "sliding_window_size"}
OF_TEXT |= {"num_local_experts": "n_routed_experts", "routed_scaling_factor": "route_scale"}
_OF_TOWER = {"native_patch_size": "patch_size", "adapter_merge_size": "spatial_merge_size"}


def in_both_spellings(config: Config, keys: Mapping[str, str]) -> dict[str, Any]:
    """Either key then overrides both."""
    both = dict(config)
    for pair in keys.items():
        if (value := agreed({key: config.get(key) for key in pair})) is not None:
            both |= dict.fromkeys(pair, value)
    return both


def whole_tower(tower: Config) -> dict[str, Any]:
    """Adds the size of its MLP, which the published config gives as a ratio."""
    both = in_both_spellings(tower, _OF_TOWER)
    if both.get("intermediate_size") is None:
        size = setting(tower, "hidden_size", int, 1024) * setting(tower, "mlp_ratio", float, 4.0)
        both["intermediate_size"] = int(size)
    return both


def published_tower(tower: Config) -> dict[str, Any]:
    """Gives the published keys for a tower that has all of transformers'."""
    size, inner = tower["hidden_size"], tower["intermediate_size"]
    ratio = inner / size if int(size * (inner / size)) == inner else (inner + 0.5) / size
    return {published: tower[key] for published, key in _OF_TOWER.items()} | {"mlp_ratio": ratio}


def layer_fields(slides: list[bool], window: int) -> Fields:
    numbers = range(len(slides))
    return {
        "window": per_layer(window * each for each in slides),
        "is_first": per_layer(number == 0 for number in numbers),
        "is_last": per_layer(number == numbers[-1] for number in numbers),
    }
