"""Gated DeltaNet."""

from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.tables.base import Cut, Naming, Table, marked_layers, norm
from reloom.model.blocks.delta_net import DeltaNet
from reloom.model.config import Config, Derived, Fields, Key
from reloom.model.layering import per_layer
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

_VARIANT, _PATTERN = "experimental_attention_variant", "linear_attention_freq"
# By the name that torch_dist gives each part.
_PACKED = {
    "in_proj": {
        "query": "query",
        "key": "key",
        "value": "value",
        "z": "gate",
        "beta": "beta",
        "alpha": "alpha",
    },
    "conv1d": {"query": "query_conv", "key": "key_conv", "value": "value_conv"},
}


def _rules(naming: Naming) -> list[Rule]:
    own = [
        Rule("A_log", "log_decay.weight", cut=Cut.ROWS),
        Rule("dt_bias", "step.bias", cut=Cut.ROWS),
        Rule("out_norm", "output_norm"),
        Rule("out_proj", "output", cut=Cut.COLUMNS),
    ]
    for module, parts in _PACKED.items():
        if naming.is_dist:
            own += [
                Rule(f"{module}.weight.{key}", f"{role}.weight", cut=Cut.ROWS) for key, role in parts.items()
            ]
        else:
            own.append(Rule(module, Pack(*parts.values()), cut=Cut.ROWS_OF_EACH_PART))
    return [
        norm("input_layernorm", "self_attention.in_proj", "delta.norm", is_fused=True),
        *within("self_attention.", "delta.", own),
    ]


def _read_layers(args: Config, fields: Fields) -> Fields:
    if args.get(_VARIANT) not in ("gated_delta_net", "gdn"):
        return {}
    if not args.get(_PATTERN):
        raise ReloomError(f"The run has gated DeltaNet layers, but no {_PATTERN} that says which.")
    marks = marked_layers(args, _PATTERN, fields["layers"], lambda layer, period: (layer + 1) % period)
    return {"mixer": per_layer(DeltaNet if marked else fields["mixer"] for marked in marks)}


def _write_layers(structure: Structure) -> dict[str, Any]:
    return {
        _VARIANT: "gated_delta_net",
        _PATTERN: [int(mixer is DeltaNet) for mixer in structure.each("mixer")],
    }


TABLE = Table(
    block=DeltaNet,
    rules=_rules,
    settings=[
        Key("linear_num_key_heads", "delta_key_heads"),
        Key("linear_key_head_dim", "delta_key_size"),
        Key("linear_num_value_heads", "delta_value_heads"),
        Key("linear_value_head_dim", "delta_value_size"),
        Key("linear_conv_kernel_dim", "delta_kernel"),
    ],
    layers=Derived((_VARIANT, _PATTERN), _read_layers, _write_layers),
    cut_by=[("delta_key_heads", "DeltaNet key heads")],
    needs_engine=True,
)
