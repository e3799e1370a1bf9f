"""Gemma 3's keys, by which the layers that have a window have rotary settings of their own."""

from typing import Any

from reloom.errors import Unmapped
from reloom.families.tables.windows import FULL, SLIDING, layer_types, window_on
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.layering import per_layer
from reloom.model.rope import with_flat_rope
from reloom.model.structure import Structure
from reloom.model.vision_settings import section

_LOCAL, _PERIOD = "rope_local_base_freq", "sliding_window_pattern"


def respelt(config: Config) -> dict[str, Any]:
    """Spells it as transformers 4 does, which transformers 5 reads too."""
    by_kind = section(config, "rope_parameters")
    local = with_flat_rope({"rope_parameters": dict(section(by_kind, SLIDING))})
    if local.get("rope_scaling") or by_kind.keys() - {FULL, SLIDING}:
        return dict(config)  # for which the row of rope_scaling refuses it
    scaling = {**section(by_kind, FULL), **section(config, "rope_scaling")}
    flat = {key: value for key, value in config.items() if key != "rope_parameters"}
    flat |= {_LOCAL: local["rope_theta"]} if "rope_theta" in local else {}
    return with_flat_rope(flat | {"rope_scaling": scaling} if scaling else flat)


def _read_layers(config: Config, fields: Fields) -> Fields:
    if config.get("rope_parameters"):
        raise Unmapped("The setting rope_parameters must be by kind of layer, and scale only full attention.")
    period, local = setting({_PERIOD: 6, **config}, _PERIOD, int), setting(config, _LOCAL, float, 10000.0)
    types = layer_types(
        config, fields, (FULL, SLIDING), lambda layer: SLIDING if (layer + 1) % period else FULL
    )
    return window_on(types, setting({"sliding_window": 4096, **config}, "sliding_window", int)) | {
        "rope_theta": per_layer(fields["rope_theta"] if kind == FULL else local for kind in types),
        "rope_scaling": per_layer(fields.get("rope_scaling") if kind == FULL else None for kind in types),
    }


def _write_layers(structure: Structure) -> dict[str, Any]:
    windows, thetas = structure.each("window"), structure.each("rope_theta")
    types, full = [SLIDING if w else FULL for w in windows], [*windows, 0].index(0)
    is_regular = all((kind == FULL) == ((layer + 1) % (full + 1) == 0) for layer, kind in enumerate(types))
    return ({_PERIOD: full + 1} if is_regular else {}) | {
        "layer_types": types,
        "sliding_window": max(windows) or 4096,
        _LOCAL: thetas[windows.index(max(windows))],
        "rope_theta": [*thetas, 1e6][full],
        "rope_scaling": [*structure.each("rope_scaling"), None][full],
    }


LAYERS = Derived(
    ("layer_types", "sliding_window", _PERIOD, f"_{_PERIOD}", _LOCAL), _read_layers, _write_layers
)
