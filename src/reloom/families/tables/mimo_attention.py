"""MiMo-V2-Flash's attention. A layer with a window has sinks, twice the key/value heads and a rotation of its own.

transformers has other keys for it than the published config, which serving engines and Megatron-Bridge read. Both are
written, and they must agree.
"""

from typing import Any

from reloom.errors import ReloomError, Unmapped
from reloom.families.tables.windows import FULL, SLIDING, layer_types, of_both_kinds
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.layering import PREDICTED, per_layer
from reloom.model.structure import Structure
from reloom.model.vision_settings import section

_THETAS = {FULL: 5e6, SLIDING: 1e4}
_FRACTION, _SCALE, _SIZE = "partial_rotary_factor", "attention_value_scale", "sliding_window_size"
_OWN_KEYS = ("layer_types", "sliding_window", "rope_parameters", "v_head_dim", _SCALE, _SIZE)
_PUBLISHED_KEYS = (
    *(
        "hybrid_layer_pattern",
        "moe_layer_freq",
        "layernorm_epsilon",
        "rope_theta",
        "swa_rope_theta",
        _FRACTION,
    ),
    *("swa_num_attention_heads", "swa_num_key_value_heads", "swa_head_dim", "swa_v_head_dim"),
    *("add_swa_attention_sink_bias", "add_full_attention_sink_bias"),
)


def by_kind(slides: list[bool], full: Fields, sliding: Fields) -> Fields:
    """It takes the settings of the two kinds of layer. A prediction layer is dense, and has a window."""
    full, sliding = full | {"window": 0, "attention_sinks": False}, sliding | {"attention_sinks": True}
    layers = {name: per_layer((sliding if slid else full)[name] for slid in slides) for name in full}
    return layers | {PREDICTED + name: value for name, value in (sliding | {"feed": Mlp}).items()}


def _rope(config: Config, kind: str) -> Fields:
    stated = config.get("rope_parameters") is not None
    own = section(section(config, "rope_parameters"), kind) if stated else {"rope_theta": _THETAS[kind]}
    if own.get("rope_type", "default") != "default":
        raise Unmapped("reloom maps this family's rope_parameters only where they stretch no positions.")
    return {
        "rope_theta": setting(own, "rope_theta", float),
        "rotary_fraction": setting(own, _FRACTION, float, 0.334),
    }


def _read(config: Config, fields: Fields) -> Fields:
    types = layer_types(config, fields, (FULL, SLIDING), lambda n: SLIDING if n and (n + 1) % 6 else FULL)
    # That key counts the tokens before the query.
    has_size, heads = config.get(_SIZE) is not None, fields["kv_heads"]
    window = setting(config, _SIZE, int) + 1 if has_size else setting(config, "sliding_window", int, 129)
    full, sliding = _rope(config, FULL), _rope(config, SLIDING) | {"window": window}
    size = setting(config, "v_head_dim", int, 128)
    found = by_kind(
        [kind == SLIDING for kind in types], full | {"kv_heads": heads}, sliding | {"kv_heads": 2 * heads}
    )
    found["value_head_size"] = 0 if size == fields["head_size"] else size
    found["value_scale"] = setting({_SCALE: 0.707, **config}, _SCALE, float, 1.0)
    published = _published(Structure.of(fields | found))
    for key in _PUBLISHED_KEYS:
        if config.get(key) not in (None, published[key]):
            raise ReloomError(
                f"transformers ignores {key}, which is {config[key]!r:.60}, and takes it to be {published[key]!r:.60}."
            )
    return found


def _published(structure: Structure) -> dict[str, Any]:
    full_theta, sliding_theta = of_both_kinds(structure, "rope_theta")
    return {
        "hybrid_layer_pattern": [int(window > 0) for window in structure.each("window")],
        "moe_layer_freq": [int(feed is Experts) for feed in structure.each("feed")],
        "layernorm_epsilon": structure["norm_eps"],
        "rope_theta": full_theta,
        "swa_rope_theta": sliding_theta,
        _FRACTION: structure["rotary_fraction"],
        "swa_num_attention_heads": structure["heads"],
        "swa_num_key_value_heads": of_both_kinds(structure, "kv_heads")[1],
        "swa_head_dim": structure["head_size"],
        "swa_v_head_dim": structure["value_head_size"] or structure["head_size"],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
    }


def _write(structure: Structure) -> dict[str, Any]:
    windows, window = structure.each("window"), of_both_kinds(structure, "window")[1] or 129
    ropes = zip(
        _THETAS, *(of_both_kinds(structure, name) for name in ("rope_theta", "rotary_fraction")), strict=True
    )
    return _published(structure) | {
        "num_key_value_heads": of_both_kinds(structure, "kv_heads")[0] // (1 + all(windows)),
        "layer_types": [SLIDING if each else FULL for each in windows],
        "sliding_window": window,
        _SIZE: window - 1,
        "v_head_dim": structure["value_head_size"] or structure["head_size"],
        _SCALE: structure["value_scale"],
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": theta, _FRACTION: part}
            for kind, theta, part in ropes
        },
    }


SETTINGS = Derived((*_OWN_KEYS, *_PUBLISHED_KEYS), _read, _write)
