"""Mamba-2, and with it Megatron's hybrid model, each of whose layers is a single block."""

from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.tables.base import Cut, Naming, Table, is_on, norm
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mamba2 import Mamba2
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.layering import single_blocks, symbols_of
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

PATTERN, OLDER_PATTERN = "hybrid_layer_pattern", "hybrid_override_pattern"
# By the name that torch_dist gives each part.
_PROJECTED = {"z": "gate", "x": "value", "B": "write", "C": "read", "dt": "step"}
_CONVOLVED = {"x": "value_conv", "B": "write_conv", "C": "read_conv"}


def mixer_rules(naming: Naming) -> list[Rule]:
    own = [
        Rule("A_log", "log_decay.weight", cut=Cut.ROWS),
        Rule("D", "skip.weight", cut=Cut.ROWS),
        Rule("dt_bias", "step.bias", cut=Cut.ROWS),
        Rule("norm", "output_norm", cut=Cut.ROWS),
        Rule("out_proj", "output", cut=Cut.COLUMNS),
    ]
    packed = [
        ("in_proj", "weight", _PROJECTED),
        ("conv1d", "weight", _CONVOLVED),
        ("conv1d", "bias", _CONVOLVED),
    ]
    for module, kind, parts in packed:
        name, roles = f"{module}.{kind}", {key: f"{role}.{kind}" for key, role in parts.items()}
        if naming.is_dist:
            own += [Rule(f"{name}.{key}", role, cut=Cut.ROWS) for key, role in roles.items()]
        else:  # in 0.21 the convolution is no longer a module
            newer = f"conv1d_{kind}" if module == "conv1d" else name
            own.append(Rule(newer, Pack(*roles.values()), also=(name,), cut=Cut.ROWS_OF_EACH_PART))
    return own


def _rules(naming: Naming) -> list[Rule]:
    return [
        norm("norm", "mixer.in_proj", "mamba.norm", is_fused=True),
        *within("mixer.", "mamba.", mixer_rules(naming)),
    ]


def pattern_in(args: Config) -> str:
    """Without the marks between pipeline stages. It is empty unless the model is a hybrid."""
    return (
        (setting(args, PATTERN, str, "") or setting(args, OLDER_PATTERN, str, ""))
        .replace("|", "")
        .rstrip("/")
    )


def _read_layers(args: Config, fields: Fields) -> Fields:
    pattern = pattern_in(args)
    if not pattern and not is_on(args, "is_hybrid_model"):
        return {}
    if "M" not in pattern or "/" in pattern or fields["prediction_layers"]:
        raise ReloomError(
            f"The run's {PATTERN} is {pattern!r:.80}. reloom maps a hybrid model that has Mamba layers and no "
            "prediction layers, or whose layers are pairs of attention or DeltaNet and a feed-forward block."
        )
    return single_blocks(pattern, PATTERN)


def _write_layers(structure: Structure) -> dict[str, Any]:
    # As a list, moe_layer_freq also says that torch_dist numbers the layers and does not stack them.
    marks = [int(feed is Experts) for feed in structure.each("feed")]
    return {PATTERN: symbols_of(structure.each("mixer"), structure.each("feed")), "moe_layer_freq": marks}


SIZES: list[Setting] = [
    Key("mamba_head_dim", "mamba_head_size", default=64),
    Key(
        "mamba_num_heads",
        "mamba_heads",
        default=lambda fields: 2 * fields["hidden_size"] // (fields["mamba_head_size"] or 1),
    ),
    Key("mamba_num_groups", "mamba_groups", default=8),
    Key("mamba_state_dim", "mamba_state_size", default=128),
]

TABLE = Table(
    block=Mamba2,
    rules=_rules,
    settings=[
        *SIZES,
        Derived((), lambda args, fields: {"mamba_kernel": 4, "mamba_norm_eps": 1e-5}),  # fixed in its code
    ],
    layers=Derived((PATTERN, OLDER_PATTERN, "is_hybrid_model"), _read_layers, _write_layers),
    cut_by=[("mamba_groups", "Mamba groups")],
    needs_engine=True,
)
