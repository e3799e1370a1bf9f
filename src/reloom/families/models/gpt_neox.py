"""GPT-NeoX. Megatron-Core cannot run attention and MLP side by side, as Pythia and GPT-NeoX-20B do."""

from dataclasses import replace

from reloom.families.tables.classic import EQUAL_HEADS
from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.packing import Pack, Rule
from reloom.model.schema import Schema, within

_PARALLEL = "use_parallel_residual"
_LAYER = [
    Rule("input_layernorm", "attention.norm"),
    Rule(
        "attention.query_key_value", Pack("attention.query", "attention.key", "attention.value", per="head")
    ),
    Rule("attention.dense", "attention.output"),
    Rule("post_attention_layernorm", "mlp.norm"),
    Rule("mlp.dense_h_to_4h", "mlp.up"),
    Rule("mlp.dense_4h_to_h", "mlp.down"),
]


def _read_parallel(config: Config, fields: Fields) -> Fields:
    return {"other": {_PARALLEL: True}} if setting(config, _PARALLEL, bool, True) else {}


GPT_NEOX = replace(
    decoder_family(
        "gpt_neox",
        "GPTNeoX",
        settings=[
            EQUAL_HEADS,
            Key("layer_norm_eps", "norm_eps", default=1e-5),
            Key("rotary_emb_base", "rope_theta", default=10000.0, also="rope_theta"),
            Key("rotary_pct", "rotary_fraction", default=0.25, also="partial_rotary_factor"),
            Key("attention_bias", "qkv_bias", "attention_output_bias", default=True),
            Derived(
                (_PARALLEL,), _read_parallel, lambda structure: {_PARALLEL: _PARALLEL in structure.other}
            ),
        ],
        defaults=dict.fromkeys(("num_key_value_heads", "head_dim", "rms_norm_eps", "rope_theta"), UNUSED)
        | {"hidden_act": "gelu", "max_position_embeddings": 2048},
        norm="layer",
        gated=False,
        mlp_bias=True,
    ),
    prefix="gpt_neox.",
    schema=Schema(
        Rule("gpt_neox.embed_in", "embedding.words"),
        *within("gpt_neox.layers.{}.", "layers.{}.", _LAYER),
        Rule("gpt_neox.final_layer_norm", "final_norm"),
        Rule("embed_out", "lm_head.output"),
        Rule("score", "sequence_head"),
    ),
    live_rules=[Rule("lm_head", "lm_head.output", also=("embed_out",))],
    stale=["*rotary_emb.inv_freq", "*.attention.bias", "*.attention.masked_bias"],
)
