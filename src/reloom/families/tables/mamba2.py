"""What the families with Mamba-2 share, and the keys of those whose layers are single blocks."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.model.config import Config, Derived, Fields, Key, Setting, Usually, setting
from reloom.model.layering import prediction_symbols, single_block_prediction, single_blocks, symbols_of
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure
from reloom.model.tower import PREDICTIONS

RULES = [
    Rule("in_proj", Pack("gate", "value", "write", "read", "step")),
    Rule("conv1d", Pack("value_conv", "write_conv", "read_conv")),
    Rule("dt_bias", "step.bias"),
    Rule("A_log", "log_decay.weight"),
    Rule("D", "skip.weight"),
    Rule("norm", "output_norm"),
    Rule("out_proj", "output"),
]
_PATTERN, _LISTED = "hybrid_override_pattern", "layers_block_type"
_SYMBOLS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}
_PREDICTION_PATTERN, _PREDICTION_LISTED = "mtp_hybrid_override_pattern", "mtp_layers_block_type"
_PREDICTIONS = Key("num_nextn_predict_layers", "prediction_layers", default=0)
_BEYOND_FLOAT32 = 3.5e38


def _no_limit(key: str) -> Setting:
    """JSON has no infinity, so each tool that saves a config spells it in its own way."""
    usually = Usually(key)

    def read(config: Config, fields: Fields) -> Fields:
        match config.get(key):
            case [0, {"__float__": "Infinity"} | "Infinity" | "inf"]:
                return {}
            case [0, int(most) | float(most)] if most >= _BEYOND_FLOAT32:
                return {}
        return usually.read(config, fields)

    return Derived(usually.keys, read, usually.write)


def prediction_in_two_layers(attention: list[Rule], feed: list[Rule]) -> list[Rule]:
    """The names have room for one prediction layer, and so skip its number to take an expert's."""
    joining = [Rule("enorm", "embedding_norm"), Rule("hnorm", "hidden_norm"), Rule("eh_proj", "projection")]
    rules = [
        *within("mtp.layers.0.", PREDICTIONS, [*within("", "prediction.", joining), *attention]),
        *within("mtp.layers.1.", PREDICTIONS, [*feed, Rule("final_layernorm", "prediction.final_norm")]),
    ]
    return [replace(rule, name=rule.name.replace("{}", "{1}")) for rule in rules]


def _symbols(listed: object, key: str) -> str:
    if not isinstance(listed, list) or not all(str(kind) in _SYMBOLS for kind in listed):
        raise ReloomError(f"The setting {key} must list {', '.join(_SYMBOLS)}.")
    return "".join(_SYMBOLS[kind] for kind in listed)


def _read_layers(config: Config, fields: Fields) -> Fields:
    listed = config.get(_LISTED) or config.get("layer_types")
    if listed is None:
        return single_blocks(setting(config, _PATTERN, str), _PATTERN)
    return single_blocks(_symbols(listed, _LISTED), _LISTED)


def _write_layers(structure: Structure) -> dict[str, Any]:
    """Uses the spelling that both transformers and NVIDIA's code on the Hub read."""
    pattern = symbols_of(structure.each("mixer"), structure.each("feed"))
    return {_PATTERN: pattern, "num_hidden_layers": len(pattern)}


def _read_prediction(config: Config, fields: Fields) -> Fields:
    count = _PREDICTIONS.read(config, fields)
    if not count["prediction_layers"]:
        return count
    listed = config.get(_PREDICTION_LISTED)
    key, pattern = _PREDICTION_LISTED, _symbols(listed, _PREDICTION_LISTED) if listed else "*E"
    if pattern == "*E":  # as in transformers, the older key yields only to a list that is not the default
        key, pattern = _PREDICTION_PATTERN, setting(config, _PREDICTION_PATTERN, str, pattern)
    return count | single_block_prediction(pattern, key, fields)


def _write_prediction(structure: Structure) -> dict[str, Any]:
    pattern = {_PREDICTION_PATTERN: prediction_symbols(structure.predicted("feed"))}
    return _PREDICTIONS.write(structure) | (pattern if structure["prediction_layers"] else {})


SINGLE_BLOCKS: list[Setting] = [
    Derived((_PATTERN, _LISTED, "layer_types", "num_hidden_layers"), _read_layers, _write_layers),
    Derived(
        (*_PREDICTIONS.keys, _PREDICTION_PATTERN, _PREDICTION_LISTED), _read_prediction, _write_prediction
    ),
]
NEMOTRON_KEYS: list[Setting] = [
    Key("mamba_num_heads", "mamba_heads", default=128),
    Key("mamba_head_dim", "mamba_head_size", default=64),
    Key("n_groups", "mamba_groups", default=8, also="mamba_n_groups"),
    Key("ssm_state_size", "mamba_state_size", default=128),
    Key("conv_kernel", "mamba_kernel", default=4, also="mamba_d_conv"),
    Usually("mamba_hidden_act", "silu"),
    # mlx-lm has no defaults for these.
    *(Usually(key, False, stated=True) for key in ("attention_bias", "mamba_proj_bias", "use_bias")),
    Usually("use_conv_bias", True, stated=True),
    _no_limit("time_step_limit"),
    _no_limit("mamba_dt_limit"),
]


def _read_falcon(config: Config, fields: Fields) -> Fields:
    widened = setting(config, "mamba_expand", int, 2) * fields["hidden_size"]
    inner = setting({"mamba_d_ssm": 1024, **config}, "mamba_d_ssm", int, widened)
    size, rest = divmod(inner, fields["mamba_heads"] or 1)
    if rest or config.get("mamba_d_head", "auto") not in ("auto", size):
        raise ReloomError(f"The settings mamba_n_heads and mamba_d_head do not make {inner} channels.")
    is_normed = setting(config, "mamba_rms_norm", bool, False)
    found = {"mamba_head_size": size, "mamba_norm_eps": fields["norm_eps"] if is_normed else 0.0}
    if is_normed and setting(config, _BEFORE_GATE, bool, True):
        found["other"] = fields.get("other", {}) | {_BEFORE_GATE: True}
    return found


def _write_falcon(structure: Structure) -> dict[str, Any]:
    return {
        "mamba_d_ssm": structure["mamba_heads"] * structure["mamba_head_size"],
        "mamba_d_head": structure["mamba_head_size"],
        "mamba_rms_norm": structure["mamba_norm_eps"] > 0,
        _BEFORE_GATE: _BEFORE_GATE in structure.other,
    }


_BEFORE_GATE = "mamba_norm_before_gate"
FALCON_KEYS: list[Setting] = [
    Key("mamba_n_heads", "mamba_heads", default=128),
    Key("mamba_n_groups", "mamba_groups", default=1),
    Key("mamba_d_state", "mamba_state_size", default=256),
    Key("mamba_d_conv", "mamba_kernel", default=4),
    Derived(("mamba_d_ssm", "mamba_d_head", "mamba_rms_norm", _BEFORE_GATE), _read_falcon, _write_falcon),
    Usually("mamba_conv_bias", True),
    Usually("mamba_proj_bias", False),
    Usually("projectors_bias", False),
    _no_limit("time_step_limit"),
]
