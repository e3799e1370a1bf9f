"""The keys that say which layers attend through a sliding window."""

from collections.abc import Callable, Sequence
from typing import Any

from reloom.errors import ReloomError
from reloom.model.config import Config, Derived, Fields, Setting, setting
from reloom.model.layering import per_layer
from reloom.model.structure import Structure

SLIDING, FULL = "sliding_attention", "full_attention"


def layer_types(
    config: Config, fields: Fields, allowed: Sequence[str], usual: Callable[[int], str]
) -> list[str]:
    """Gives the kind of each layer: as `layer_types` lists them, or else the `usual` one for its number."""
    types, layers = config.get("layer_types"), fields["layers"]
    if types is None:
        return [usual(layer) for layer in range(layers)]
    if not isinstance(types, list) or len(types) != layers or any(kind not in allowed for kind in types):
        raise ReloomError(f"The setting layer_types must list {' or '.join(allowed)} for {layers} layers.")
    return types


def window_on(types: Sequence[str], window: int) -> Fields:
    return {"window": per_layer(window if kind == SLIDING else 0 for kind in types)}


def window_on_every_layer(default: int = 0) -> Setting:
    def read(config: Config, fields: Fields) -> Fields:
        return {"window": setting({"sliding_window": default, **config}, "sliding_window", int, 0)}

    return Derived(
        ("sliding_window",), read, lambda structure: {"sliding_window": max(structure.each("window")) or None}
    )


def window_by_layer_types(default: int, usual: Callable[[int], str]) -> Setting:
    def read(config: Config, fields: Fields) -> Fields:
        window = setting({"sliding_window": default, **config}, "sliding_window", int, 0)
        return window_on(layer_types(config, fields, (FULL, SLIDING), usual), window)

    def write(structure: Structure) -> dict[str, Any]:
        windows = structure.each("window")
        return {
            "sliding_window": max(windows) or default,
            "layer_types": [SLIDING if each else FULL for each in windows],
        }

    return Derived(("sliding_window", "layer_types"), read, write)


def of_both_kinds(structure: Structure, name: str) -> tuple[Any, Any]:
    """Gives a setting in the layers without a window, and in those with one."""
    found = dict(zip(map(bool, structure.each("window")), structure.each(name), strict=True))
    return found.get(False, structure[name]), found.get(True, structure.predicted(name))
