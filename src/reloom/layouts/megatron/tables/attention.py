"""Ordinary attention."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.tables.base import Cut, Naming, Table, is_on, marked_layers, norm
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.depth_scaled import DepthScaledAttention
from reloom.model.blocks.indexed_attention import IndexedAttention
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

RULES = [
    Rule("linear_qkv", Pack("query", "gate", "key", "value", per="group"), cut=Cut.ROWS),
    Rule("q_layernorm", "query_norm"),
    Rule("k_layernorm", "key_norm"),
    Rule("core_attention.softmax_offset", "sinks.weight", cut=Cut.ROWS),
    Rule("linear_proj", "output", cut=Cut.COLUMNS),
    Rule("linear_proj.post_layernorm", "output_norm"),
]


def _rules(naming: Naming) -> list[Rule]:
    return [
        norm("input_layernorm", "self_attention.linear_qkv", "attention.norm", naming.fuses_norms),
        *within("self_attention.", "attention.", RULES),
    ]


def _read_groups(args: Config, fields: Fields) -> Fields:
    heads = fields["heads"]
    return {
        "kv_heads": setting(args, "num_query_groups", int, heads)
        if is_on(args, "group_query_attention")
        else heads
    }


def _write_groups(structure: Structure) -> dict[str, Any]:
    groups = structure["kv_heads"]
    return {"group_query_attention": groups != structure["heads"], "num_query_groups": groups}


def _read_scale(args: Config, fields: Fields) -> Fields:
    if (scale := setting(args, "softmax_scale", float, 0.0)) and abs(
        scale**2 * fields["head_size"] - 1
    ) > 1e-9:
        raise ReloomError(f"The run's softmax_scale is {scale}, which reloom has no counterpart for.")
    return {}


def _read_window(args: Config, fields: Fields) -> Fields:
    match args.get("window_size"):
        case None | [-1, _]:
            return {}
        case [int(left), 0] if left >= 0:
            slides = marked_layers(args, "window_attn_skip_freq", fields["layers"], _slides)
            return {"window": per_layer((left + 1) * marked for marked in slides)}
    raise ReloomError("The run's window_size is not (tokens to the left, 0), which is all that reloom maps.")


def _slides(layer: int, period: int) -> bool:
    return not period or (layer + 1) % period != 0


def _write_window(structure: Structure) -> dict[str, Any]:
    windows = structure.each("window")
    return {
        "window_size": (max(windows) - 1, 0) if any(windows) else None,
        "window_attn_skip_freq": [int(window > 0) for window in windows]
        if any(windows) and not all(windows)
        else None,
    }


def _read_rotated(args: Config, fields: Fields) -> Fields:
    if not args.get("no_rope_freq"):
        return {}
    skips = marked_layers(
        args, "no_rope_freq", fields["layers"], lambda layer, period: (layer + 1) % period == 0
    )
    return {"rotated": per_layer(not skipped for skipped in skips)}


def _write_rotated(structure: Structure) -> dict[str, Any]:
    skips = [int(not rotated) for rotated in structure.each("rotated")]
    return {"no_rope_freq": skips} if any(skips) else {}


WINDOW = Derived(("window_size", "window_attn_skip_freq"), _read_window, _write_window)
EXTRAS: list[Setting] = [
    Key(
        "softmax_type",
        "attention_sinks",
        default="vanilla",
        means={"vanilla": False, "learnable": True},
        quiet=True,
    ),
    Key("attention_output_gate", "attention_gate", default=False, quiet=True),
    Key("rotary_interleaved", "rope_interleaved", default=False, quiet=True),
    Derived(("no_rope_freq",), _read_rotated, _write_rotated),
]

TABLE = Table(
    block=Attention,
    rules=_rules,
    settings=[
        Key("kv_channels", "head_size", default=lambda fields: fields["hidden_size"] // fields["heads"]),
        Derived(("group_query_attention", "num_query_groups"), _read_groups, _write_groups),
        Key("qk_layernorm", "qk_norm", default=False),
        Derived(("softmax_scale",), _read_scale),
        WINDOW,
        *EXTRAS,
    ],
    layers=Derived((), lambda args, fields: {"mixer": Attention}),
    cut_by=[("heads", "attention heads")],
)
# Its provider names the tensors of the index, which lie outside the layers.
INDEXED = replace(TABLE, block=IndexedAttention, layers=None)

_OF_BEAM = [
    Rule("self_attention.output_gate_bias.bias", "attention.head_gate.bias", cut=Cut.ROWS),
    Rule("post_self_attn_layernorm", "attention.output_norm"),
    *(Rule("post_mlp_layernorm", f"{feed}.output_norm") for feed in ("mlp", "moe")),
]
DEPTH_SCALED = replace(INDEXED, block=DepthScaledAttention, rules=lambda naming: [*_rules(naming), *_OF_BEAM])
