"""Between PaddleNLP's config and Hugging Face's. They share most keys, but not what each key does."""

import re
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.paddle.folders import VERSION_KEY
from reloom.model.config import Config, setting
from reloom.model.family import declared_classes
from reloom.model.remarks import Remarks

_SECOND_SPELLINGS = {
    "num_classes": "num_labels",
    "dropout": "classifier_dropout",
    "n_positions": "max_position_embeddings",
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
}
_ENCODER_FIXED = {"position_embedding_type": None, "is_decoder": None, "add_cross_attention": None}
# What PaddleNLP computes, whatever a config says under these keys. None is Hugging Face's default.
_FIXED: dict[str, dict[str, Any]] = {
    "bert": _ENCODER_FIXED,
    "ernie": _ENCODER_FIXED | {"layer_norm_eps": 1e-12},
    "llama": dict.fromkeys(("head_dim", "attention_bias", "mlp_bias", "rope_parameters"))
    | {"hidden_act": "silu"},
}
# PaddleNLP's own keys that change the arithmetic, each with the value that does not.
_NEUTRAL: dict[str, dict[str, Any]] = {
    "bert": {"fuse": False},
    "ernie": {},
    "llama": {"alibi": False, "use_long_sequence_strategies": False},
}
# Its own keys, once they have been acted on. Most choose kernels or parallelism.
_OWN_KEYS = re.compile(
    r"paddlenlp_version|init_(args|class)|fuse|fuse_\w+|use_(fused|flash|fast)_\w+|\w*recompute\w*|alibi"
    r"|\w*long_sequence\w+|rope_scaling_(type|factor)|\w+_parallel(_degree|_rank|_output)?|virtual_pp_degree"
    r"|seq_length|pool_act|task_id|quantization_config|dpo_config|immediate_clear_past_key_value"
    r"|use_last_token_for_generation"
)
_ROPE_TYPES = {"linear": "linear", "dynamic_ntk": "dynamic"}


def is_own(config: Config) -> bool:
    return VERSION_KEY in config or "init_class" in config


def flattened(stored: Config) -> dict[str, Any]:
    """Gives it in today's spelling. An old config keeps the base model's settings among its class's arguments."""
    arguments = stored.get("init_args")
    config: dict[str, Any] = {}
    for layer in [*(arguments if isinstance(arguments, list) else []), stored]:
        if isinstance(layer, dict):
            config |= {_SECOND_SPELLINGS.get(key) or key: value for key, value in layer.items()}
    if "init_class" in config:
        config["architectures"] = [config["init_class"]]
    if names := declared_classes(config):
        config["architectures"] = [
            name.removesuffix("Pipe").replace("Pretraining", "PreTraining") for name in names
        ]
    return config


def in_hf_keys(config: Config, model_type: str, remarks: Remarks) -> dict[str, Any]:
    """Gives what PaddleNLP computes under a flat `config`. Its own keys stay, so that `--set` can change them."""
    fixed = _FIXED[model_type]
    result = {key: value for key, value in config.items() if key not in fixed}
    for key, value in fixed.items():
        if value is not None:
            result[key] = value
            if config.get(key, value) != value:
                remarks.note(f"PaddleNLP ignores the config's {key} and uses {value}; so does reloom.")
    return result | _rope(config, remarks) if model_type == "llama" else result


def _rope(config: Config, remarks: Remarks) -> dict[str, Any]:
    match config.get("rope_scaling"):
        case {"rope_type": "llama3"}:
            return {}
        case ignored if ignored:
            remarks.note("PaddleNLP ignores a rope_scaling that is not llama3's; so does reloom.")
    kind = setting(config, "rope_scaling_type", str, "")
    if not kind:
        return {"rope_scaling": None}
    factor = setting({"rope_scaling_factor": 1.0, **config}, "rope_scaling_factor", float)
    if kind in _ROPE_TYPES:
        return {"rope_scaling": {"rope_type": _ROPE_TYPES[kind], "factor": factor}}
    size = setting(config, "hidden_size", int) // setting(config, "num_attention_heads", int)
    if kind != "ntk" or size <= 2:
        raise ReloomError(
            f"The setting rope_scaling_type is {kind[:80]!r}, which reloom has no counterpart for."
        )
    return {  # no more than a larger base
        "rope_scaling": None,
        "rope_theta": setting(config, "rope_theta", float, 10000.0) * factor ** (size / (size - 2)),
        "max_position_embeddings": int(setting(config, "max_position_embeddings", int, 2048) * factor),
    }


def require_neutral(config: Config, model_type: str) -> None:
    for key, neutral in _NEUTRAL[model_type].items():
        if setting(config, key, bool, neutral) != neutral:
            raise ReloomError(
                f"The setting {key} is true. That changes what the model computes, or how its weights are "
                "stored, and reloom has no counterpart for it."
            )
    quantisation = config.get("quantization_config")
    if isinstance(quantisation, dict) and any(map(quantisation.get, ("weight_quantize_algo", "quant_type"))):
        raise ReloomError("The model is quantised by PaddleNLP. Convert the unquantised model.")
    if model_type == "ernie" and config.get("use_task_id") and (task := setting(config, "task_id", int, 0)):
        raise ReloomError(
            f"The setting task_id is {task}, but other frameworks take task 0 unless each call names another.\n"
            f"Convert with --set task_id=0, and pass task_type_ids of {task} to the model."
        )


def without_own_keys(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not _OWN_KEYS.fullmatch(key)}


def in_own_keys(config: Config, model_type: str) -> dict[str, Any]:
    """Gives the nearest that PaddleNLP has to a Hugging Face `config`."""
    # With `use_cache` or `return_dict`, PaddleNLP's models return other things than its users expect.
    lost = {*_FIXED[model_type], "use_cache", "return_dict", "torch_dtype", "transformers_version"}
    result = {key: value for key, value in without_own_keys(config).items() if key not in lost}
    if model_type != "llama" and result.get("pad_token_id") is None:
        result["pad_token_id"] = 0  # the default attention mask is made from it
    scaling = result.pop("rope_scaling", None) or {}
    if scaling.get("rope_type") == "llama3":
        # PaddleNLP 3 looks at the first key alone. PaddleNLP 2 would ignore it, and fails on the second.
        result |= {"rope_scaling": scaling, "rope_scaling_type": "llama3"}
    for own, kind in _ROPE_TYPES.items():
        if scaling.get("rope_type") == kind:
            result |= {"rope_scaling_type": own, "rope_scaling_factor": scaling.get("factor")}
    return result | {VERSION_KEY: None}
