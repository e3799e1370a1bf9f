"""What the families with Mamba-2 share, and the keys of those whose layers are single blocks."""

from typing import Any

from reloom.errors import ReloomError
from reloom.model.config import Config, Derived, Fields, Key, Setting, Usually, setting
from reloom.model.layering import single_blocks, symbols_of
from reloom.model.packing import Pack, Rule
from reloom.model.structure import Structure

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
NO_LIMIT = [(0, float("inf")), [0, float("inf")], [0, {"__float__": "Infinity"}]]


def _read_layers(config: Config, fields: Fields) -> Fields:
    listed = config.get(_LISTED) or config.get("layer_types")
    if listed is None:
        return single_blocks(setting(config, _PATTERN, str), _PATTERN)
    if not isinstance(listed, list) or not all(str(kind) in _SYMBOLS for kind in listed):
        raise ReloomError(f"The setting {_LISTED} must list {', '.join(_SYMBOLS)}.")
    return single_blocks("".join(_SYMBOLS[kind] for kind in listed), _LISTED)


def _write_layers(structure: Structure) -> dict[str, Any]:
    """In the spelling that both transformers and NVIDIA's code on the Hub read."""
    pattern = symbols_of(structure.each("mixer"), structure.each("feed"))
    return {_PATTERN: pattern, "num_hidden_layers": len(pattern)}


SINGLE_BLOCKS = Derived((_PATTERN, _LISTED, "layer_types", "num_hidden_layers"), _read_layers, _write_layers)
NEMOTRON_KEYS: list[Setting] = [
    Key("mamba_num_heads", "mamba_heads", default=128),
    Key("mamba_head_dim", "mamba_head_size", default=64),
    Key("n_groups", "mamba_groups", default=8, also="mamba_n_groups"),
    Key("ssm_state_size", "mamba_state_size", default=128),
    Key("conv_kernel", "mamba_kernel", default=4, also="mamba_d_conv"),
    Usually("mamba_hidden_act", "silu"),
    Usually("time_step_limit", *NO_LIMIT),
    Usually("mamba_dt_limit", *NO_LIMIT),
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
    Usually("time_step_limit", *NO_LIMIT),
]
