"""The decoders in which most layers have a recurrent state: gated DeltaNet's, or Mamba-2's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reloom.layouts.gguf.architecture import Architecture
from reloom.layouts.gguf.forms import DECAY, SQUEEZED, Form, regrouped, shaped
from reloom.layouts.gguf.tables import rope
from reloom.layouts.gguf.tables.mixtures import ANY_WIDTH, EXPERTS, ROUTING, SHARED_WIDTH
from reloom.layouts.gguf.tables.shared import (
    GROUPED_HEADS,
    HEAD_SIZE,
    KV_HEADS,
    LATE_NORM_NAMES,
    MAY_TIE,
    MLP_BIAS,
    MLP_WIDTH,
    PREDICTIONS,
    WIDTH,
    decoder,
    each_layer,
    period_of,
)
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.delta_net import DeltaNet
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config, Derived, Fields, Key, Setting, only_written, setting
from reloom.model.layering import per_layer, single_blocks
from reloom.model.packing import Pack, Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

_INTERVAL, _INNER = "full_attention_interval", "ssm.inner_size"
_STATE = [
    Rule("attn_norm", "norm"),
    Rule("ssm_a", "log_decay.weight"),
    Rule("ssm_dt", "step"),
    Rule("ssm_norm", "output_norm"),
    Rule("ssm_out", "output"),
]


def _read_mixers(config: Config, fields: Fields) -> Fields:
    every = setting({_INTERVAL: 4, **config}, _INTERVAL, int)
    return {"mixer": per_layer(DeltaNet if (n + 1) % every else Attention for n in range(fields["layers"]))}


def _write_mixers(structure: Structure) -> dict[str, Any]:
    return {_INTERVAL: period_of([mixer is Attention for mixer in structure.each("mixer")])}


def _delta_net(
    name: str,
    families: str,
    settings: Sequence[Setting],
    layer: Sequence[Rule],
    forms: Mapping[str, list[Form]],
    **fixed: Any,
) -> Architecture:
    rows: list[Setting] = [
        GROUPED_HEADS,
        *HEAD_SIZE,
        MAY_TIE,
        rope.THETA,
        rope.PARTIAL,
        rope.scaling(),
        Derived((_INTERVAL,), _read_mixers, _write_mixers),
        Key("ssm.conv_kernel", "delta_kernel"),
        Key("ssm.state_size", "delta_key_size", "delta_value_size"),
        Key("ssm.group_count", "delta_key_heads"),
        Key("ssm.time_step_rank", "delta_value_heads"),
        only_written(
            lambda structure: {_INNER: structure["delta_value_heads"] * structure["delta_value_size"]}
        ),
    ]
    rules = [
        *LATE_NORM_NAMES,
        Rule("attn_q", Pack("attention.query", "attention.gate", per="head")),
        *within("", "delta.", [*_STATE, *_DELTA_NET, *layer]),
    ]
    usual = {"ssm_conv1d": [SQUEEZED], "ssm_a": [DECAY], "ffn_gate_inp_shexp": [SQUEEZED]}
    return decoder(
        name,
        families,
        [*settings, *rows],
        rules,
        {"qk_norm": True, "attention_gate": True, "prediction_mixer": Attention, **fixed},
        forms={module: [*usual.get(module, ()), *forms.get(module, ())] for module in {*usual, *forms}},
    )


def _tiled(axis: int, is_per_head: bool) -> list[Form]:
    """llama.cpp wants the first value head of each key head, then the second of each, and so on."""

    def sizes(length: int, structure: Structure) -> tuple[int, int, int, int]:
        keys, run = structure["delta_key_heads"], 1 if is_per_head else structure["delta_value_size"]
        return 1, keys, structure["delta_value_heads"] // keys, run

    return [regrouped(axis, sizes)]


_DELTA_NET = [
    Rule("attn_qkv", Pack("query", "key", "value")),
    Rule("attn_gate", "gate"),
    Rule("ssm_conv1d", Pack("query_conv", "key_conv", "value_conv")),
    Rule("ssm_beta", "beta"),
    Rule("ssm_alpha", "alpha"),
]
_TILED = {
    **dict.fromkeys(("attn_qkv", "attn_gate", "ssm_conv1d"), _tiled(0, is_per_head=False)),
    **dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), _tiled(0, is_per_head=True)),
    "ssm_out": _tiled(1, is_per_head=False),
}
_SPARSE = [*EXPERTS, ANY_WIDTH, SHARED_WIDTH]
_ROUTED: dict[str, Any] = {"feed": Experts, "router_normalised": True, "shared_expert_gate": True}
_LATER = [PREDICTIONS, rope.IN_SECTIONS]

QWEN3_NEXT = _delta_net(
    "qwen3next", "qwen3_next", _SPARSE, [Rule("ssm_ba", Pack("beta", "alpha", per="group"))], {}, **_ROUTED
)
QWEN3_5 = _delta_net("qwen35", "qwen3_5_text qwen3_5", [*_LATER, MLP_WIDTH], [], _TILED)
QWEN3_5_MOE = _delta_net(
    "qwen35moe", "qwen3_5_moe_text qwen3_5_moe", [*_LATER, *_SPARSE], [], _TILED, **_ROUTED
)


def _read_blocks(config: Config, fields: Fields) -> Fields:
    """A layer with no width is a mixer, and one with no key heads either is Mamba."""
    heads, widths = each_layer(config, KV_HEADS, fields), each_layer(config, WIDTH, fields)
    feed = "E" if config.get("expert_count") else "-"
    pattern = "".join(
        feed if width else "*" if count else "M" for count, width in zip(heads, widths, strict=True)
    )
    return single_blocks(pattern, WIDTH) | {
        "kv_heads": max(heads) or fields["heads"],
        "ffn_size": max(widths) or fields["hidden_size"],
        "mamba_head_size": setting(config, _INNER, int) // fields["mamba_heads"],
        "mamba_norm_eps": fields["norm_eps"],
    }


def _write_blocks(structure: Structure) -> dict[str, Any]:
    heads = [structure["kv_heads"] if mixer is Attention else 0 for mixer in structure.each("mixer")]
    width = structure["expert_size"] if structure.has(Experts) else structure["ffn_size"]
    return {
        KV_HEADS: np.array(heads, np.int32),
        WIDTH: np.array([width if feed else 0 for feed in structure.each("feed")], np.int32),
        _INNER: structure["mamba_heads"] * structure["mamba_head_size"],
    }


def _nemotron_h(name: str, settings: Sequence[Setting]) -> Architecture:
    mamba = [
        Rule("ssm_in", Pack("gate", "value", "write", "read", "step")),
        Rule("ssm_conv1d", Pack("value_conv", "write_conv", "read_conv")),
        Rule("ssm_dt.bias", "step.bias"),
        Rule("ssm_d", "skip.weight"),
    ]
    column = shaped(lambda shape, structure: (*shape, 1))
    by_group = shaped(
        lambda shape, structure: (structure["mamba_groups"], shape[0] // structure["mamba_groups"])
    )
    return decoder(
        name,
        "nemotron_h",
        [
            *HEAD_SIZE,
            MAY_TIE,
            Key("ssm.conv_kernel", "mamba_kernel"),
            Key("ssm.state_size", "mamba_state_size"),
            Key("ssm.group_count", "mamba_groups"),
            Key("ssm.time_step_rank", "mamba_heads"),
            Derived((), _read_blocks, _write_blocks),
            *settings,
        ],
        [
            *within("", "mamba.", [*_STATE, *mamba]),
            Rule("attn_norm", "mlp.norm"),
            Rule("attn_norm", "moe.norm"),
            Rule("ffn_latent_down", "moe.latent_down"),
            Rule("ffn_latent_up", "moe.latent_up"),
        ],
        {"gated": False, "positions": "none", "activation": "relu2"}
        | {"router_score": "sigmoid", "router_selection_bias": True},
        forms={"ssm_conv1d": [SQUEEZED], "ssm_a": [DECAY, column], "ssm_d": [column], "ssm_norm": [by_group]},
        unadapted=["ffn_latent_down", "ffn_latent_up"],
    )


_LATENT_SIZE = Key("moe_latent_size", "expert_latent_size", default=0, quiet=True)

ARCHITECTURES = [
    QWEN3_NEXT,
    QWEN3_5,
    QWEN3_5_MOE,
    _nemotron_h("nemotron_h", [MLP_BIAS]),
    _nemotron_h("nemotron_h_moe", [*EXPERTS, SHARED_WIDTH, *ROUTING, _LATENT_SIZE]),
]
