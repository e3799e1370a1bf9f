"""BERT, and Megatron's pre-norm BERT."""

from collections.abc import Sequence
from typing import Any

from reloom.families.tables.classic import BIASES, EQUAL_HEADS
from reloom.model.config import Key, Setting, Usually
from reloom.model.family import DENSE, Family
from reloom.model.packing import Rule
from reloom.model.schema import Schema, within

SETTINGS: list[Setting] = [
    Key("vocab_size", "vocab_size"),
    Key("hidden_size", "hidden_size"),
    Key("num_hidden_layers", "layers"),
    Key("num_attention_heads", "heads"),
    EQUAL_HEADS,
    Key("intermediate_size", "ffn_size"),
    Key("hidden_act", "activation", default="gelu"),
    Key("max_position_embeddings", "max_positions", default=512),
    Key("type_vocab_size", "token_types", default=2),
    Key("layer_norm_eps", "norm_eps", default=1e-12),
    Key("tie_word_embeddings", "tied", default=True),
    Usually("position_embedding_type", "absolute"),
    Usually("is_decoder", False),
    Usually("add_cross_attention", False),
]

_LAYER = [
    Rule("attention.self.query", "attention.query"),
    Rule("attention.self.key", "attention.key"),
    Rule("attention.self.value", "attention.value"),
    Rule("attention.output.dense", "attention.output"),
    Rule("attention.output.LayerNorm", "attention.norm"),
    Rule("intermediate.dense", "mlp.up"),
    Rule("output.dense", "mlp.down"),
    Rule("output.LayerNorm", "mlp.norm"),
]

_BASE = [
    Rule("embeddings.word_embeddings", "embedding.words"),
    Rule("embeddings.position_embeddings", "embedding.positions"),
    Rule("embeddings.token_type_embeddings", "embedding.token_types"),
    Rule("embeddings.LayerNorm", "embedding.norm"),
    *within("encoder.layer.{}.", "layers.{}.", _LAYER),
    Rule("pooler.dense", "pooler"),
]

HEADS = [
    Rule("cls.predictions.transform.dense", "lm_head.transform"),
    Rule("cls.predictions.transform.LayerNorm", "lm_head.norm"),
    Rule("cls.predictions.decoder.weight", "lm_head.output.weight"),
    Rule("cls.predictions.bias", "lm_head.output.bias", also=("cls.predictions.decoder.bias",)),
    Rule("cls.seq_relationship", "next_sentence"),
    Rule("qa_outputs", "span_head"),
    Rule("classifier", "sequence_head"),
    Rule("classifier", "token_head"),
]


def bert_family(
    model_type: str,
    class_stem: str,
    prefix: str = "bert.",
    settings: Sequence[Setting] = (),
    base: Sequence[Rule] = (),
    **fixed: Any,
) -> Family:
    """Gives BERT, but for more `settings`, and `base` rules that override those of the base model."""
    return Family(
        model_type=model_type,
        prefix=prefix,
        classes={
            f"{class_stem}Model": {"pooler"},
            f"{class_stem}ForPreTraining": {"pooler", "lm_head", "next_sentence"},
            f"{class_stem}ForMaskedLM": {"lm_head"},
            f"{class_stem}ForNextSentencePrediction": {"pooler", "next_sentence"},
            f"{class_stem}ForQuestionAnswering": {"span_head"},
            f"{class_stem}ForSequenceClassification": {"pooler", "sequence_head"},
            f"{class_stem}ForTokenClassification": {"token_head"},
        },
        fixed={"kind": "encoder", "norm": "layer", "positions": "learned", **DENSE, **BIASES, **fixed},
        settings=[*SETTINGS, *settings],
        schema=Schema(*within(prefix, "", [*_BASE, *base]), *HEADS),
        stale=["*embeddings.position_ids", "*embeddings.token_type_ids"],
    )


BERT = bert_family("bert", "Bert", norm_place="post", embedding_norm=True)

MEGATRON_BERT = bert_family(
    "megatron-bert",
    "MegatronBert",
    base=[
        Rule("encoder.layer.{}.attention.ln", "layers.{}.attention.norm"),
        Rule("encoder.layer.{}.ln", "layers.{}.mlp.norm"),
        Rule("encoder.ln", "final_norm"),
    ],
)
