"""The keys of Gemma 4's layers. Those without a window have heads and a rotation of their own."""

from typing import Any

from reloom.errors import ReloomError, Unmapped
from reloom.families.tables.windows import FULL, SLIDING, layer_types, of_both_kinds
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.layering import per_layer
from reloom.model.structure import Structure
from reloom.model.vision_settings import section

SAME, BORROWING, WIDE = "attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp"
_SIZE, _HEADS, _BY_LAYER = "global_head_dim", "num_global_key_value_heads", "per_layer_config"
_FRACTION = "partial_rotary_factor"
_ROPES = {
    FULL: {"rope_type": "proportional", _FRACTION: 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}


def by_kind(slides: list[bool], config: Config, full: Fields, sliding: Fields) -> Fields:
    """It takes the settings of the two kinds of layer. Megatron-Bridge has the keys that this reads too."""
    full = full | {"window": 0, "rope_scaling": {"rope_type": "proportional"}}
    full["values_are_keys"] = setting(config, SAME, bool, False)
    sliding = sliding | {"rope_scaling": None, "rotary_fraction": 1.0, "values_are_keys": False}
    return {name: per_layer((sliding if slid else full)[name] for slid in slides) for name in full}


def read_borrowing(config: Config, fields: Fields, slides: list[bool]) -> Fields:
    first = len(slides) - setting(config, BORROWING, int, 0)
    if first < 1 or set(slides[:first]) != set(slides):
        raise ReloomError(f"The setting {BORROWING} leaves a kind of layer with no keys to borrow.")
    borrowed, is_wide = [layer >= first for layer in range(len(slides))], setting(config, WIDE, bool, False)
    sizes = (fields["ffn_size"] * (1 + (is_wide and each)) for each in borrowed)
    return {"keys_borrowed": per_layer(borrowed), "ffn_size": per_layer(sizes)}


def write_borrowing(structure: Structure) -> dict[str, Any]:
    return {BORROWING: sum(structure.each("keys_borrowed")), WIDE: len(set(structure.each("ffn_size"))) > 1}


def _rope(config: Config, kind: str) -> Fields:
    own = section(section(config, "rope_parameters") or _ROPES, kind)
    if own.get("rope_type", "default") != _ROPES[kind]["rope_type"] or own.get("factor", 1) != 1:
        raise Unmapped(
            f"reloom maps the rope_parameters of {kind} only as {_ROPES[kind]['rope_type']}, unstretched."
        )
    return {
        "rope_theta": setting(own, "rope_theta", float),
        "rotary_fraction": setting(own, _FRACTION, float, 1.0),
    }


def _full_heads(config: Config, fields: Fields, slides: list[bool]) -> Fields:
    own: Config = {"head_dim": setting(config, _SIZE, int, 512)}
    if config.get(SAME):  # transformers obeys it only then
        own = {**own, "num_key_value_heads": config.get(_HEADS)}
    if _BY_LAYER in config:
        listed = {str(layer).lstrip("0") or "0": each for layer, each in section(config, _BY_LAYER).items()}
        own = section(listed, str(slides.index(False)))
        unlike = [n for n, slid in enumerate(slides) if section(listed, str(n)) != ({} if slid else own)]
        if unlike or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise Unmapped(
                f"The setting {_BY_LAYER} may only give the same heads to every layer without a window."
            )
    size = setting(own, "head_dim", int, fields["head_size"])
    return {"head_size": size, "kv_heads": setting(own, "num_key_value_heads", int, fields["kv_heads"])}


def _read(config: Config, fields: Fields) -> Fields:
    types = layer_types(config, fields, (FULL, SLIDING), lambda layer: SLIDING if (layer + 1) % 6 else FULL)
    slides = [kind == SLIDING for kind in types[:-1]] + [False]  # whatever the config says of the last
    sliding = fields | _rope(config, SLIDING) | {"window": setting(config, "sliding_window", int, 512)}
    found = by_kind(slides, config, _rope(config, FULL) | _full_heads(config, fields, slides), sliding)
    return found | read_borrowing(config, fields, slides) | {"value_norm_eps": fields["norm_eps"]}


def _write(structure: Structure) -> dict[str, Any]:
    sizes, heads, thetas = (
        of_both_kinds(structure, name) for name in ("head_size", "kv_heads", "rope_theta")
    )
    fraction = of_both_kinds(structure, "rotary_fraction")[0]
    return write_borrowing(structure) | {
        "layer_types": [SLIDING if window else FULL for window in structure.each("window")],
        "sliding_window": max(structure.each("window")) or 512,
        "head_dim": sizes[1],
        _SIZE: sizes[0],
        "num_key_value_heads": heads[1],
        _HEADS: heads[0],
        SAME: any(structure.each("values_are_keys")),
        "rope_parameters": {
            FULL: _ROPES[FULL] | {"rope_theta": thetas[0], _FRACTION: fraction},
            SLIDING: _ROPES[SLIDING] | {"rope_theta": thetas[1]},
        },
    }


_KEYS = ("layer_types", "sliding_window", "rope_parameters", SAME, BORROWING, WIDE, _SIZE, _HEADS, _BY_LAYER)
SETTINGS = Derived(_KEYS, _read, _write)
