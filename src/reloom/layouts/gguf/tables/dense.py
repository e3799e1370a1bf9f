"""Llama and the dense decoders that are like it."""

from dataclasses import replace
from typing import Any

from reloom.layouts.gguf.tables import rope
from reloom.layouts.gguf.tables.mixtures import EXPERT_COUNTS
from reloom.layouts.gguf.tables.shared import (
    EVEN_HEADS,
    GROUPED_HEADS,
    HEAD_SIZE,
    MAY_TIE,
    MLP_BIAS,
    MLP_WIDTH,
    OUTPUT_BIAS,
    QKV_BIAS,
    WIDTH,
    WINDOW,
    decoder,
)
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config, Derived, Fields, Key, only_with, only_written, read_settings, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Pack, Rule
from reloom.model.structure import Structure

_PLAIN = [MLP_WIDTH, GROUPED_HEADS, MAY_TIE, rope.THETA]
_SIZED = [*_PLAIN, *HEAD_SIZE, rope.WHOLE, QKV_BIAS]
_LIKE_LLAMA = [*_SIZED, OUTPUT_BIAS, rope.scaling("llama3")]


def _read_feed(config: Config, fields: Fields) -> Fields:
    if setting(config, "expert_count", int, 0):
        return {"feed": Experts, "router_normalised": True}
    return read_settings([MLP_BIAS], config, {})


LLAMA = decoder(
    "llama",
    "llama mistral mixtral",
    [
        *_LIKE_LLAMA,
        Derived((), _read_feed, MLP_BIAS.write),
        only_with(Experts, [*EXPERT_COUNTS, Key(WIDTH, "expert_size")]),
    ],
    forms=rope.PAIRED,
)

_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
    "logits_scaling": "logit_scale",
}


def _read_multipliers(config: Config, fields: Fields) -> Fields:
    usual = {"attention_multiplier": fields["head_size"] ** -0.5} if fields["head_size"] else {}
    found = {
        name: setting(config, key, float, 0.0) or usual.get(name, 1.0) for name, key in _MULTIPLIERS.items()
    }
    return {"other": found}


def _write_multipliers(structure: Structure) -> dict[str, Any]:
    return {key: float(structure.other.get(name, 1.0)) for name, key in _MULTIPLIERS.items()}


GRANITE = decoder(
    "granite",
    "granite",
    [*_LIKE_LLAMA, MLP_BIAS, Derived((), _read_multipliers, _write_multipliers)],
    forms=rope.PAIRED,
)

_EVERY_FOURTH_UNROTATED = Derived(
    (), lambda config, fields: {"rotated": per_layer(n % 4 != 3 for n in range(fields["layers"]))}
)
SMOLLM3 = decoder("smollm3", "smollm3", [*_SIZED, rope.scaling(), _EVERY_FOURTH_UNROTATED], forms=rope.PAIRED)

PHI3 = decoder(
    "phi3",
    "phi3",
    # Older builds require the key of the window, and no build obeys it.
    [
        *_PLAIN,
        EVEN_HEADS,
        rope.PARTIAL,
        rope.scaling("longrope"),
        only_written(lambda structure: {WINDOW: 0}),
    ],
    [
        Rule("attn_qkv", Pack("attention.query", "attention.key", "attention.value")),
        Rule("ffn_up", Pack("mlp.gate", "mlp.up")),
    ],
)

QWEN2 = decoder("qwen2", "qwen2", [*_PLAIN, EVEN_HEADS, QKV_BIAS, rope.scaling()])
QWEN3 = decoder("qwen3", "qwen3", [*_SIZED, rope.scaling()], fixed={"qk_norm": True})
QWEN2_VL = replace(
    QWEN2, name="qwen2vl", families=["qwen2_5_vl", "qwen2"], settings=[*QWEN2.settings, rope.IN_SECTIONS]
)

ARCHITECTURES = [
    LLAMA,
    GRANITE,
    SMOLLM3,
    PHI3,
    QWEN2,
    QWEN3,
    QWEN2_VL,
    rope.with_deep_stack(QWEN3, "qwen3vl", "qwen3_vl"),
]
