"""Gemma and Gemma 2, and what Gemma 3 shares with them."""

from collections.abc import Mapping, Sequence
from typing import Any

from reloom.families.models.qwen import ATTENTION_BIAS
from reloom.families.tables.decoder import UNUSED, decoder_family
from reloom.families.tables.windows import FULL, SLIDING, window_by_layer_types
from reloom.model.config import Config, Derived, Fields, Key, Setting, Usually, only_written, setting
from reloom.model.family import Family
from reloom.model.packing import Rule
from reloom.model.structure import Structure

_TANH, _SCALAR = "gelu_pytorch_tanh", "query_pre_attn_scalar"
_DEFAULTS = {
    "head_dim": 256,
    "hidden_act": UNUSED,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
_SHARED: list[Setting] = [ATTENTION_BIAS, Usually("use_bidirectional_attention", False)]


def activation(key: str, *tanh: str) -> Setting:
    """Serving engines know the tanh form by one name only. `tanh` has more names that mean it in this family."""
    plain = Key(key, "activation", default=_TANH)
    return Derived(
        (key,),
        lambda config, fields: plain.read({} if config.get(key) in tanh else config, fields),
        lambda structure: {key: _TANH if structure["activation"] == "gelu_new" else structure["activation"]},
    )


def _read_scalar(config: Config, fields: Fields) -> Fields:
    size = setting({_SCALAR: 256, **config}, _SCALAR, int)
    return {"attention_scale_size": 0 if size == fields["head_size"] else size}


def _write_scalar(structure: Structure) -> dict[str, Any]:
    return {_SCALAR: structure["attention_scale_size"] or structure["head_size"]}


def with_output_norms(
    model_type: str, stem: str, settings: Sequence[Setting], defaults: Mapping[str, Any], **fixed: Any
) -> Family:
    return decoder_family(
        model_type,
        stem,
        [
            *_SHARED,
            activation("hidden_activation"),
            Derived((_SCALAR,), _read_scalar, _write_scalar),
            *settings,
        ],
        [
            Rule("post_attention_layernorm", "attention.output_norm"),
            Rule("pre_feedforward_layernorm", "mlp.norm"),
            Rule("post_feedforward_layernorm", "mlp.output_norm"),
        ],
        {**_DEFAULTS, "num_key_value_heads": 4, **defaults},
        centred=["*"],
        scaled_embedding=True,
        output_norms=True,
        **fixed,
    )


GEMMA = decoder_family(
    "gemma",
    "Gemma",
    [*_SHARED, activation("hidden_act", "gelu")],
    defaults=_DEFAULTS | {"num_key_value_heads": 16},
    centred=["*"],
    scaled_embedding=True,
)

GEMMA2 = with_output_norms(
    "gemma2",
    "Gemma2",
    [
        window_by_layer_types(4096, lambda layer: FULL if layer % 2 else SLIDING),
        Key("attn_logit_softcapping", "attention_cap", default=50.0, null=0.0),
        Key("final_logit_softcapping", "logit_cap", default=30.0, null=0.0),
        only_written(activation("hidden_act").write),  # SGLang reads this too.
    ],
    {},
)
