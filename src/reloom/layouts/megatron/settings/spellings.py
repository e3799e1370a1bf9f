"""Other spellings of Megatron-LM's `args`: in older releases, in forks, and in megatron-core's config classes."""

from typing import Any

from reloom.errors import ReloomError
from reloom.model.config import Config, setting

# To the name that the tables use, which wins if a run has both.
OLDER = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "use_shared_expert_gate": "moe_shared_expert_gate",  # ms-swift 3
    "use_gated_attention": "attention_output_gate",  # slime
}
# To the name in `args`. Megatron-Bridge saves these.
CLASS_FIELDS = {
    "seq_length": "max_position_embeddings",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "bias_activation_fusion": "bias_gelu_fusion",
}
_YARN_FIELDS = {
    "yarn_rotary_scaling_factor": "rotary_scaling_factor",
    "yarn_mscale": "mscale",
    "yarn_mscale_all_dim": "mscale_all_dim",
}
TRANSLATED = {
    *OLDER,
    *CLASS_FIELDS,
    *_YARN_FIELDS,
    "share_embeddings_and_output_weights",
    "activation_func",
    "gated_linear_unit",
    "transformer_layer_spec",
    "partial_rotary_factor",
}

_ACTIVATIONS: dict[tuple[str, bool], dict[str, Any]] = {
    ("silu", True): {"swiglu": True},
    ("quick_gelu", True): {"quick_geglu": True},
    ("fast_gelu", True): {"fast_geglu": True},
    ("squared_relu", False): {"squared_relu": True},
    ("gelu", False): {},
}
_ONLY_IN_ARGS = {
    *(arg for args in _ACTIVATIONS.values() for arg in args),
    *(
        "group_query_attention",
        "untie_embeddings_and_output_weights",
        "ckpt_format",
        "no_persist_layer_norm",
        "spec",
    ),
}


def in_usual_spelling(args: Config) -> dict[str, Any]:
    older = {new: args[old] for old, new in OLDER.items() if old in args and not args.get(new)}
    # ms-swift 3 computes its rope from this, whatever rotary_percent says.
    if args.get("partial_rotary_factor"):
        older["rotary_percent"] = args["partial_rotary_factor"]
    if args.get("multi_latent_attention") and "seed" in args and "cache_mla_latents" not in args:
        # Megatron 0.12 and 0.13, which lack that argument, stretch YaRN from this length.
        older["original_max_position_embeddings"] = args.get("max_position_embeddings")
    return {**args, **older}


def args_from_config(fields: Config, activation: str) -> dict[str, Any]:
    """It takes the fields of a model's config classes, and the name of its `activation_func`."""
    args = {**fields, **{arg: fields[name] for name, arg in CLASS_FIELDS.items() if name in fields}}
    args["group_query_attention"] = True
    args["untie_embeddings_and_output_weights"] = not setting(
        fields, "share_embeddings_and_output_weights", bool, True
    )
    args["bias_gelu_fusion"] = setting(args, "bias_gelu_fusion", bool, False)
    if fields.get("position_embedding_type") == "yarn" and not fields.get("multi_latent_attention"):
        args |= {arg: fields.get(name) for name, arg in _YARN_FIELDS.items()}
        if args["mscale"] is None or args["mscale_all_dim"] is None:  # Megatron then ignores the other too
            args["mscale"] = args["mscale_all_dim"] = None
    is_gated = setting(fields, "gated_linear_unit", bool, False)
    if (activation, is_gated) not in _ACTIVATIONS:
        form = "gated" if is_gated else "plain"
        raise ReloomError(
            f"The run's activation_func is {activation} in a {form} MLP, which reloom has no counterpart for."
        )
    return args | _ACTIVATIONS[activation, is_gated]


def config_from_args(args: Config) -> tuple[dict[str, Any], str]:
    """Undoes `args_from_config`, for the args that reloom writes."""
    (activation, is_gated), _ = next(
        item for item in _ACTIVATIONS.items() if all(args.get(arg) for arg in item[1])
    )
    names = {arg: name for name, arg in CLASS_FIELDS.items()} | {"padded_vocab_size": "vocab_size"}
    if args.get("position_embedding_type") == "yarn":
        names |= {arg: name for name, arg in _YARN_FIELDS.items()}
    fields = {
        names.get(arg, arg): list(value) if isinstance(value, tuple) else value
        for arg, value in args.items()
        if arg not in _ONLY_IN_ARGS
    }
    fields["share_embeddings_and_output_weights"] = not args["untie_embeddings_and_output_weights"]
    return fields | {"gated_linear_unit": is_gated}, activation
