"""GPT-2."""

from reloom.families.tables.classic import BIASES, EQUAL_HEADS
from reloom.families.tables.decoder import restated
from reloom.model.config import Key, Usually
from reloom.model.family import DENSE, Family
from reloom.model.packing import Pack, Rule
from reloom.model.schema import Schema, within

_LAYER = [
    Rule("ln_1", "attention.norm"),
    Rule("attn.c_attn", Pack("attention.query", "attention.key", "attention.value"), transposed=True),
    Rule("attn.c_proj", "attention.output", transposed=True),
    Rule("ln_2", "mlp.norm"),
    Rule("mlp.c_fc", "mlp.up", transposed=True),
    Rule("mlp.c_proj", "mlp.down", transposed=True),
]

GPT2 = Family(
    model_type="gpt2",
    prefix="transformer.",
    classes={
        "GPT2LMHeadModel": {"lm_head"},
        "GPT2Model": set(),
        "GPT2ForSequenceClassification": {"sequence_head"},
    },
    fixed={"kind": "decoder", "norm": "layer", "positions": "learned", **DENSE, **BIASES},
    settings=[
        Key("vocab_size", "vocab_size"),
        Key("n_embd", "hidden_size", also="hidden_size"),
        Key("n_layer", "layers", also="num_hidden_layers"),
        Key("n_head", "heads", also="num_attention_heads"),
        EQUAL_HEADS,
        Key("n_inner", "ffn_size", default=lambda fields: 4 * fields["hidden_size"]),
        Key("n_positions", "max_positions", default=1024, also="max_position_embeddings"),
        restated("n_ctx", lambda structure: structure["max_positions"]),
        Key("activation_function", "activation", default="gelu_new"),
        Key("layer_norm_epsilon", "norm_eps", default=1e-5),
        Key("scale_attn_weights", "scaled_attention", default=True),
        Key("tie_word_embeddings", "tied", default=True),
        Usually("scale_attn_by_inverse_layer_idx", False),
        Usually("add_cross_attention", False),
    ],
    schema=Schema(
        Rule("transformer.wte", "embedding.words"),
        Rule("transformer.wpe", "embedding.positions"),
        *within("transformer.h.{}.", "layers.{}.", _LAYER),
        Rule("transformer.ln_f", "final_norm"),
        Rule("lm_head", "lm_head.output"),
        Rule("score", "sequence_head"),
    ),
    stale=["*.attn.bias", "*.attn.masked_bias"],
)
