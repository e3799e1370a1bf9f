"""What every model has: its sizes, norms and activation, its two ends, and its prediction layers."""

from typing import Any

from reloom.layouts.megatron.tables.base import Cut, is_on
from reloom.layouts.megatron.tables.positions import POSITIONS
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.packing import Rule
from reloom.model.structure import Structure


def _read_activation(args: Config, fields: Fields) -> Fields:
    if is_on(args, "swiglu"):
        return {"activation": "silu", "gated": True}
    if is_on(args, "squared_relu"):
        return {"activation": "relu2"}
    if is_on(args, "quick_geglu"):
        return {"activation": "quick_gelu", "gated": True}
    if is_on(args, "fast_geglu"):  # no flag, but what `spellings` makes of Gemma's activation_func
        return {"activation": "gelu_new", "gated": True}
    # The fused kernel is the tanh form. Only models from before megatron-core obey openai_gelu.
    is_fused = fields["mlp_bias"] and setting(args, "bias_gelu_fusion", bool, True)
    is_tanh = is_fused or (is_on(args, "openai_gelu") and is_on(args, "use_legacy_models"))
    return {"activation": "gelu_new" if is_tanh else "gelu"}


def _write_activation(structure: Structure) -> dict[str, Any]:
    activation, is_gated = structure["activation"], structure["gated"]
    is_quick = is_gated and activation == "quick_gelu"
    args = {"swiglu": is_gated and not is_quick, "squared_relu": activation == "relu2"}
    if is_quick:
        # Otherwise experts that are not grouped would clamp before they add their bias.
        return args | {"quick_geglu": True, "bias_gelu_fusion": False}
    return args if is_gated else args | {"bias_gelu_fusion": activation == "gelu_new"}


def _read_qkv_bias(args: Config, fields: Fields) -> Fields:
    return {"qkv_bias": fields["mlp_bias"] or is_on(args, "add_qkv_bias")}


REPEATED = "mtp_use_repeated_layer"
_PREDICTIONS = Key("mtp_num_layers", "prediction_layers", default=0, null=0)


def distinct_predictions(args: Config, depths: int) -> int:
    """A run may predict at every depth with one and the same layer."""
    return min(depths, 1) if is_on(args, REPEATED) else depths


def _read_predictions(args: Config, fields: Fields) -> Fields:
    depths = _PREDICTIONS.read(args, fields)["prediction_layers"]
    return {"prediction_layers": distinct_predictions(args, depths)}


SETTINGS: list[Setting] = [
    Key("num_layers", "layers"),
    Key("hidden_size", "hidden_size"),
    Key("ffn_hidden_size", "ffn_size", default=lambda fields: 4 * fields["hidden_size"]),
    Key("num_attention_heads", "heads"),
    Key("max_position_embeddings", "max_positions"),
    Key("normalization", "norm", default="LayerNorm", means={"LayerNorm": "layer", "RMSNorm": "rms"}),
    Key("layernorm_epsilon", "norm_eps", default=1e-5),
    Key("add_bias_linear", "mlp_bias", "attention_output_bias", default=True),
    Derived(("add_qkv_bias",), _read_qkv_bias, lambda structure: {"add_qkv_bias": structure["qkv_bias"]}),
    Derived(
        ("swiglu", "squared_relu", "quick_geglu", "fast_geglu", "bias_gelu_fusion", "openai_gelu"),
        _read_activation,
        _write_activation,
    ),
    Key("activation_func_clamp_value", "activation_limit", default=0.0, quiet=True),
    Key("glu_linear_offset", "activation_offset", default=0.0, quiet=True),
    Key("untie_embeddings_and_output_weights", "tied", default=False, means={True: False, False: True}),
    Derived((*_PREDICTIONS.keys, REPEATED), _read_predictions, _PREDICTIONS.write),
    POSITIONS,
]

PREDICTION = [
    Rule("enorm", "prediction.embedding_norm"),
    Rule("hnorm", "prediction.hidden_norm"),
    Rule("eh_proj", "prediction.projection", cut=Cut.ROWS),
    Rule("final_layernorm", "prediction.final_norm"),
]


def ends(stack: str) -> list[Rule]:
    return [
        Rule("embedding.word_embeddings", "embedding.words", cut=Cut.ROWS),
        Rule("embedding.position_embeddings", "embedding.positions"),
        Rule("embedding.tokentype_embeddings", "embedding.token_types"),
        Rule("per_layer_embedding", "layer_inputs.words", cut=Cut.ROWS),
        Rule("per_layer_model_proj", "layer_inputs.projection", cut=Cut.ROWS),
        Rule("per_layer_proj_norm", "layer_inputs.norm"),
        Rule(f"{stack}.final_layernorm", "final_norm"),
        Rule("output_layer", "lm_head.output", cut=Cut.ROWS),
        Rule("lm_head.dense", "lm_head.transform"),
        Rule("lm_head.layer_norm", "lm_head.norm"),
        Rule("pooler.dense", "pooler"),
        Rule("binary_head", "next_sentence"),
    ]
