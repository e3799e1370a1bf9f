"""The tensors of the BERTs in DeepSpeed's examples: BingBertSquad and bing_bert."""

from collections.abc import Iterable
from functools import cache
from typing import Literal, TypeAlias

from reloom.families.models.bert import HEADS
from reloom.model.packing import Pack, Rule
from reloom.model.schema import Schema, within

Layers: TypeAlias = Literal["kernel", "torch"]

PREFIX = "bert."
FINAL_NORM = "encoder.FinalLayerNorm"  # of the kernel's names, the only sign of pre-LN
MARKS: dict[Layers, str] = {
    "kernel": "encoder.layer.0.attn_qkvw",
    "torch": "encoder.layer.0.intermediate.dense_act.weight",
}

_W_B = ("w", "b")
_LINEARS = {
    "kernel": [
        Rule("attn_qkv", Pack("attention.query", "attention.key", "attention.value"), suffixes=_W_B),
        Rule("attn_o", "attention.output", suffixes=_W_B),
        Rule("inter_", "mlp.up", suffixes=_W_B),
        Rule("output_", "mlp.down", suffixes=_W_B),
    ],
    "torch": [
        Rule("attention.self.query", "attention.query"),
        Rule("attention.self.key", "attention.key"),
        Rule("attention.self.value", "attention.value"),
        Rule("attention.output.dense", "attention.output"),
        Rule("intermediate.dense_act", "mlp.up"),
        Rule("output.dense", "mlp.down"),
    ],
}
_NORMS = {
    ("kernel", "post"): [
        Rule("attn_n", "attention.norm", suffixes=_W_B),
        Rule("norm_", "mlp.norm", suffixes=_W_B),
    ],
    # `attn_n` always follows attention, which in a pre-LN layer is before the MLP.
    ("kernel", "pre"): [
        Rule("norm_", "attention.norm", suffixes=_W_B),
        Rule("attn_n", "mlp.norm", suffixes=_W_B),
    ],
    ("torch", "post"): [
        Rule("attention.output.LayerNorm", "attention.norm"),
        Rule("output.LayerNorm", "mlp.norm"),
    ],
    ("torch", "pre"): [
        Rule("PreAttentionLayerNorm", "attention.norm"),
        Rule("PostAttentionLayerNorm", "mlp.norm"),
    ],
}
# The second spellings are those of a transformers model into which kernel layers were put.
_BASE = [
    Rule("embeddings.word_embeddings", "embedding.words"),
    Rule("embeddings.position_embeddings", "embedding.positions"),
    Rule("embeddings.token_type_embeddings", "embedding.token_types"),
    Rule("embeddings.LayerNorm", "embedding.norm"),
    Rule(FINAL_NORM, "final_norm"),
    Rule("pooler.dense_act", "pooler", also=("pooler.dense",)),
]
_HEADS = [
    *(rule for rule in HEADS if rule.role != "lm_head.transform"),
    Rule(
        "cls.predictions.transform.dense_act", "lm_head.transform", also=("cls.predictions.transform.dense",)
    ),
]


@cache
def schema(layers: Layers, norm_place: str) -> Schema:
    layer = within("encoder.layer.{}.", "layers.{}.", [*_LINEARS[layers], *_NORMS[layers, norm_place]])
    return Schema(*within(PREFIX, "", [*_BASE, *layer], also=("",)), *_HEADS)


def layers_in(names: Iterable[str]) -> Layers | None:
    return next((layers for name in names for layers, mark in MARKS.items() if name.endswith(mark)), None)


def norm_place_in(names: Iterable[str]) -> str:
    signs = (f"{FINAL_NORM}.weight", ".PreAttentionLayerNorm.weight")
    return "pre" if any(name.endswith(signs) for name in names) else "post"
