"""The variables of Google's BERT."""

from reloom.model.packing import Rule
from reloom.model.schema import Schema, within


def _dense(name: str, role: str) -> Rule:
    return Rule(name, role, transposed=True, suffixes=("/kernel", "/bias"))


def _norm(name: str, role: str) -> Rule:
    return Rule(name, role, suffixes=("/gamma", "/beta"))


def _head(scope: str, role: str) -> Rule:
    return Rule(scope, role, suffixes=("output_weights", "output_bias"))


_LAYER = [
    _dense("attention/self/query", "attention.query"),
    _dense("attention/self/key", "attention.key"),
    _dense("attention/self/value", "attention.value"),
    _dense("attention/output/dense", "attention.output"),
    _norm("attention/output/LayerNorm", "attention.norm"),
    _dense("intermediate/dense", "mlp.up"),
    _dense("output/dense", "mlp.down"),
    _norm("output/LayerNorm", "mlp.norm"),
]

SCHEMA = Schema(
    Rule("bert/embeddings/word_embeddings", "embedding.words.weight"),
    Rule("bert/embeddings/position_embeddings", "embedding.positions.weight"),
    Rule("bert/embeddings/token_type_embeddings", "embedding.token_types.weight"),
    _norm("bert/embeddings/LayerNorm", "embedding.norm"),
    *within("bert/encoder/layer_{}/", "layers.{}.", _LAYER),
    _dense("bert/pooler/dense", "pooler"),
    _dense("cls/predictions/transform/dense", "lm_head.transform"),
    _norm("cls/predictions/transform/LayerNorm", "lm_head.norm"),
    Rule("cls/predictions/output_bias", "lm_head.output.bias"),
    _head("cls/seq_relationship/", "next_sentence"),
    _head("cls/squad/", "span_head"),
    _head("", "sequence_head"),
    _head("", "token_head"),  # not Google's, but taggers that copy its classifier keep the names
)
