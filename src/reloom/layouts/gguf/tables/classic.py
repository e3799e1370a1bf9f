"""GPT-2, BERT and T5."""

from typing import Any

from reloom.families.tables.classic import BIASES, EQUAL_HEADS
from reloom.layouts.gguf.architecture import HAS, Architecture, Rescaling
from reloom.layouts.gguf.tables.shared import (
    ATTENTION,
    HEAD_SIZE,
    MAY_TIE,
    MLP_WIDTH,
    RMS_EPS,
    SIZES,
    mlp,
    schema,
)
from reloom.model.config import Config, Derived, Fields, Key, only_written
from reloom.model.family import DENSE
from reloom.model.packing import Pack, Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure

_SETTINGS = [*SIZES, MLP_WIDTH, EQUAL_HEADS, Key("attention.layer_norm_epsilon", "norm_eps")]
_FIXED: dict[str, Any] = {"norm": "layer", "positions": "learned", **DENSE, **BIASES}
_POSITIONS = Rule("position_embd", "embedding.positions")
_WITH_HEAD = frozenset({"lm_head"})

GPT2 = Architecture(
    name="gpt2",
    families=["gpt2"],
    fixed={**_FIXED, "kind": "decoder", "activation": "gelu_new", "parts": _WITH_HEAD},
    settings=[*_SETTINGS, MAY_TIE],
    schema=schema(
        [Rule("attn_qkv", Pack("attention.query", "attention.key", "attention.value"))], [_POSITIONS]
    ),
)

BERT = Architecture(
    name="bert",
    families=["bert"],
    # A file does not say which of the two GELUs it was trained with, and nearly every BERT has this one.
    fixed={**_FIXED, "kind": "encoder", "activation": "gelu", "norm_place": "post", "embedding_norm": True},
    settings=[
        *_SETTINGS,
        Key("tokenizer.ggml.token_type_count", "token_types"),
        only_written(lambda structure: {"attention.causal": False}),
    ],
    schema=schema(
        [Rule("attn_output_norm", "attention.norm"), Rule("layer_output_norm", "mlp.norm")],
        [_POSITIONS, Rule("token_types", "embedding.token_types"), Rule("token_embd_norm", "embedding.norm")],
    ),
)

_T5_ATTENTION = [*ATTENTION, Rule("attn_o", "attention.output")]
_T5_TOWER = [
    Rule("blk.0.attn_rel_b", "relative_positions"),
    *within("blk.{}.", "layers.{}.", [*_T5_ATTENTION, Rule("ffn_norm", "mlp.norm"), *mlp("mlp.")]),
    Rule("output_norm", "final_norm"),
]
_GATED = HAS + "ffn_gate.weight"


def _read_mlp(config: Config, fields: Fields) -> Fields:
    return {"gated": bool(config.get(_GATED)), "activation": "gelu_new" if config.get(_GATED) else "relu"}


def _unscaled_logits(structure: Structure) -> Rescaling | None:
    unscaled = {"scaled_logits": False}, "decoder.final_norm.weight", structure["hidden_size"] ** -0.5
    return unscaled if structure["scaled_logits"] else None


T5 = Architecture(
    name="t5",
    families=["t5", "mt5"],
    fixed={"kind": "encoder-decoder", "norm": "rms", "positions": "relative", "relative_distance": 128}
    | {"scaled_attention": False, "parts": _WITH_HEAD, **DENSE},
    settings=[
        *SIZES,
        MLP_WIDTH,
        Key("attention.head_count", "kv_heads"),
        *HEAD_SIZE,
        MAY_TIE,
        Key(RMS_EPS, "norm_eps"),
        Key("decoder_block_count", "decoder_layers", default=lambda fields: fields["layers"]),
        Key("attention.relative_buckets_count", "relative_buckets"),
        Derived((_GATED,), _read_mlp, lambda structure: {_GATED: structure["gated"]}),
    ],
    schema=Schema(
        Rule("token_embd", "embedding.words"),
        *within("enc.", "", _T5_TOWER),
        *within("dec.", "decoder.", _T5_TOWER),
        *within("dec.blk.{}.cross_", "decoder.layers.{}.cross_", _T5_ATTENTION),
        Rule("output", "lm_head.output"),
    ),
    rescaling=_unscaled_logits,
)

ARCHITECTURES = [GPT2, BERT, T5]
