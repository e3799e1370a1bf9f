"""Mamba-2, and with it Megatron's hybrid model, each of whose layers is a single block."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.tables.base import Cut, Naming, Table, is_on, norm
from reloom.layouts.megatron.tables.model import distinct_predictions
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mamba2 import Mamba2
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.layering import prediction_symbols, single_block_prediction, single_blocks, symbols_of
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

PATTERN, OLDER_PATTERN = "hybrid_layer_pattern", "hybrid_override_pattern"
PREDICTION_PATTERN = "mtp_hybrid_override_pattern"  # the older way to say what follows a slash in the pattern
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
    """Leaves out the marks between pipeline stages. It is empty unless the model is a hybrid."""
    return (
        (setting(args, PATTERN, str, "") or setting(args, OLDER_PATTERN, str, ""))
        .replace("|", "")
        .rstrip("/")
    )


def _read_layers(args: Config, fields: Fields) -> Fields:
    pattern = pattern_in(args)
    if not pattern and not is_on(args, "is_hybrid_model"):
        return {}
    layers, *predictions = pattern.split("/")
    if "M" not in layers or len(set(predictions)) > 1:
        raise ReloomError(
            f"The run's {PATTERN} is {pattern!r:.80}. reloom maps a hybrid model that has Mamba layers, or whose "
            "layers are pairs of attention or DeltaNet and a feed-forward block. Its prediction layers must be alike."
        )
    found = single_blocks(layers, PATTERN)
    if not (count := fields["prediction_layers"] or distinct_predictions(args, len(predictions))):
        return found
    key = PATTERN if predictions else PREDICTION_PATTERN
    symbols = predictions[0] if predictions else setting(args, key, str)
    return found | {"prediction_layers": count} | single_block_prediction(symbols, key, found)


def pattern_for(structure: Structure, stages: Sequence[int] = ()) -> str:
    """`stages` are the first layers of the pipeline stages."""
    symbols = symbols_of(structure.each("mixer"), structure.each("feed"))
    parts = (symbols[start:stop] for start, stop in pairwise([*(stages or [0]), None]))
    prediction = f"/{prediction_symbols(structure.predicted('feed'))}"
    return "|".join(parts) + prediction * int(structure["prediction_layers"])


def _write_layers(structure: Structure) -> dict[str, Any]:
    # As a list, moe_layer_freq also says that torch_dist numbers the layers and does not stack them.
    marks = [int(feed is Experts) for feed in structure.each("feed")]
    return {PATTERN: pattern_for(structure), "moe_layer_freq": marks}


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
    layers=Derived(
        (PATTERN, OLDER_PATTERN, PREDICTION_PATTERN, "is_hybrid_model"), _read_layers, _write_layers
    ),
    cut_by=[("mamba_groups", "Mamba groups")],
    needs_engine=True,
)
