"""RoBERTa and DistilBERT, which are BERTs under other names.

These tables serve only the layouts that hold a BERT. Elsewhere the models keep their own names, and so every tensor:
a published RoBERTa has a pooler that its class has no place for.
"""

from dataclasses import replace

from reloom.families.models.bert import BERT, bert_family
from reloom.families.models.roberta_prelayernorm import FIRST_POSITION_KEY, with_robertas_heads
from reloom.families.tables.classic import EQUAL_HEADS
from reloom.model.config import Key
from reloom.model.family import Family
from reloom.model.packing import Rule
from reloom.model.schema import Schema, within


def _roberta(model_type: str, class_stem: str) -> Family:
    like_bert = bert_family(
        model_type, class_stem, "roberta.", [FIRST_POSITION_KEY], norm_place="post", embedding_norm=True
    )
    return with_robertas_heads(like_bert)


_DISTILLED_LAYER = [
    Rule("attention.q_lin", "attention.query"),
    Rule("attention.k_lin", "attention.key"),
    Rule("attention.v_lin", "attention.value"),
    Rule("attention.out_lin", "attention.output"),
    Rule("sa_layer_norm", "attention.norm"),
    Rule("ffn.lin1", "mlp.up"),
    Rule("ffn.lin2", "mlp.down"),
    Rule("output_layer_norm", "mlp.norm"),
]

_DISTILBERT = replace(
    BERT,
    model_type="distilbert",
    prefix="distilbert.",
    # Its sequence classifier has a ReLU where BERT's pooler has tanh.
    classes={
        "DistilBertModel": set(),
        "DistilBertForMaskedLM": {"lm_head"},
        "DistilBertForQuestionAnswering": {"span_head"},
        "DistilBertForTokenClassification": {"token_head"},
    },
    fixed={**BERT.fixed, "norm_eps": 1e-12, "token_types": 0},
    settings=[
        Key("vocab_size", "vocab_size", default=30522),
        Key("dim", "hidden_size", default=768),
        Key("n_layers", "layers", default=6),
        Key("n_heads", "heads", default=12),
        EQUAL_HEADS,
        Key("hidden_dim", "ffn_size", default=3072),
        Key("activation", "activation", default="gelu"),
        Key("max_position_embeddings", "max_positions", default=512),
        Key("tie_word_embeddings", "tied", default=True),
    ],
    schema=Schema(
        Rule("distilbert.embeddings.word_embeddings", "embedding.words"),
        Rule("distilbert.embeddings.position_embeddings", "embedding.positions"),
        Rule("distilbert.embeddings.LayerNorm", "embedding.norm"),
        *within("distilbert.transformer.layer.{}.", "layers.{}.", _DISTILLED_LAYER),
        Rule("vocab_transform", "lm_head.transform"),
        Rule("vocab_layer_norm", "lm_head.norm"),
        Rule("vocab_projector", "lm_head.output"),
        Rule("qa_outputs", "span_head"),
        Rule("classifier", "token_head"),
    ),
)

BERT_KIN = {
    family.model_type: family
    for family in (
        _roberta("roberta", "Roberta"),
        _roberta("xlm-roberta", "XLMRoberta"),
        _roberta("camembert", "Camembert"),
        _DISTILBERT,
    )
}
