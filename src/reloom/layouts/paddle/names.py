"""PaddleNLP's classes and tensor names. Every linear layer stores its weight as [in, out]."""

from functools import partial

from reloom.model.packing import Pack, Rule
from reloom.model.roles import Part
from reloom.model.schema import Schema, within

_ENCODERS: dict[str, set[Part]] = {
    "Model": {"pooler"},
    "ForPretraining": {"pooler", "lm_head", "next_sentence"},
    "ForMaskedLM": {"pooler", "lm_head"},
    "ForQuestionAnswering": {"pooler", "span_head"},
    "ForSequenceClassification": {"pooler", "sequence_head"},
    "ForTokenClassification": {"pooler", "token_head"},
}
CLASSES: dict[str, dict[str, set[Part]]] = {  # by model type, which is also the base model's prefix
    "bert": {f"Bert{ending}": parts for ending, parts in _ENCODERS.items()},
    "ernie": {f"Ernie{ending}": parts for ending, parts in _ENCODERS.items()},
    "llama": {"LlamaForCausalLM": {"lm_head"}, "LlamaModel": set()},
}

_linear = partial(Rule, transposed=True)

_ENCODER_LAYER = [
    _linear("self_attn.q_proj", "attention.query"),
    _linear("self_attn.k_proj", "attention.key"),
    _linear("self_attn.v_proj", "attention.value"),
    _linear("self_attn.out_proj", "attention.output"),
    Rule("norm1", "attention.norm"),
    _linear("linear1", "mlp.up"),
    _linear("linear2", "mlp.down"),
    Rule("norm2", "mlp.norm"),
]
_ENCODER = [
    Rule("embeddings.word_embeddings", "embedding.words"),
    Rule("embeddings.position_embeddings", "embedding.positions"),
    Rule("embeddings.token_type_embeddings", "embedding.token_types"),
    Rule("embeddings.task_type_embeddings", "embedding.tasks"),
    Rule("embeddings.layer_norm", "embedding.norm"),
    *within("encoder.layers.{}.", "layers.{}.", _ENCODER_LAYER),
    _linear("pooler.dense", "pooler"),
]
_PRETRAINING_HEADS = [
    _linear("cls.predictions.transform", "lm_head.transform"),
    Rule("cls.predictions.layer_norm", "lm_head.norm"),
    Rule("cls.predictions.decoder.weight", "lm_head.output.weight", also=("cls.predictions.decoder_weight",)),
    Rule("cls.predictions.decoder_bias", "lm_head.output.bias", also=("cls.predictions.decoder.bias",)),
    _linear("cls.seq_relationship", "next_sentence"),
]
_SPAN_HEAD = [_linear("classifier", "span_head")]
_LABEL_HEADS = [_linear("classifier", "sequence_head"), _linear("classifier", "token_head")]

_LLAMA_LAYER = [
    Rule("input_layernorm", "attention.norm"),
    _linear("self_attn.q_proj", "attention.query"),
    _linear("self_attn.k_proj", "attention.key"),
    _linear("self_attn.v_proj", "attention.value"),
    _linear("self_attn.o_proj", "attention.output"),
    Rule("post_attention_layernorm", "mlp.norm"),
    _linear("mlp.gate_proj", "mlp.gate"),
    _linear("mlp.up_proj", "mlp.up"),
    _linear("mlp.down_proj", "mlp.down"),
]
FUSED_QKV = _linear(
    "self_attn.qkv_proj", Pack("attention.query", "attention.key", "attention.value", per="group")
)
FUSED_MLP = _linear("mlp.gate_up_fused_proj", Pack("mlp.gate", "mlp.up"))


def encoder_schema(base: str, heads: str, answers_questions: bool) -> Schema:
    """`base` and `heads` are the prefixes of the base model's names and of the others."""
    classifier = _SPAN_HEAD if answers_questions else _LABEL_HEADS
    return Schema(*within(base, "", _ENCODER), *within(heads, "", [*_PRETRAINING_HEADS, *classifier]))


def llama_schema(base: str, heads: str, *fused: Rule) -> Schema:
    return Schema(
        Rule(f"{base}embed_tokens", "embedding.words"),
        *within(base + "layers.{}.", "layers.{}.", [*_LLAMA_LAYER, *fused]),
        Rule(f"{base}norm", "final_norm"),
        _linear(f"{heads}lm_head", "lm_head.output"),
    )
