"""Megatron-Bridge's run_config.yaml, read as the `args` that Megatron-LM would have."""

import re
from typing import Any

from reloom.containers.text import read_yaml
from reloom.errors import ReloomError
from reloom.model.config import Config, setting
from reloom.storage.location import Location

RUN_CONFIG = "run_config.yaml"

# Other providers, such as Gemma's, keep part of their arithmetic in code that the file does not describe.
_PLAIN_PROVIDER = re.compile(r"(GPT|MLA|(Code)?Llama|Mi[sx]tral|Qwen[23]|DeepSeek|GLM|Kimi|Moonlight)\w*")
_NOT_PLAIN = re.compile(r"VL|Next|Omni|Llama4|Nemotron|GPTOSS|Qwen35|Ministral")
_ARG_NAMES = {
    "seq_length": "max_position_embeddings",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "bias_activation_fusion": "bias_gelu_fusion",
}


def bridge_args(file: Location) -> dict[str, Any]:
    config = read_yaml(file)
    model = config.get("model")
    if not isinstance(model, dict):
        raise ReloomError(f"{file} has no `model` section.")
    if config.get("peft"):
        raise ReloomError(
            f"{file} describes a PEFT run, whose checkpoint holds only an adapter. Merge it first."
        )
    provider = _target(model) or "GPTModelProvider"
    if not _PLAIN_PROVIDER.fullmatch(provider) or _NOT_PLAIN.search(provider):
        raise ReloomError(f"{file}: reloom does not know what the provider {provider} computes.")
    args = model | {arg: model[key] for key, arg in _ARG_NAMES.items() if key in model}
    args["group_query_attention"] = True
    args["untie_embeddings_and_output_weights"] = not setting(
        model, "share_embeddings_and_output_weights", bool, True
    )
    args["bias_gelu_fusion"] = setting(args, "bias_gelu_fusion", bool, False)
    if "scale_factor" in model:  # the Llama 3.1 providers scale in their own code
        args |= {"use_rope_scaling": True, "rope_scaling_factor": model["scale_factor"]}
        args["original_max_position_embeddings"] = model.get("old_context_len")
    return args | _activation(file, model)


def _activation(file: Location, model: Config) -> dict[str, Any]:
    name, is_gated = (
        _target(model.get("activation_func")) or "gelu",
        setting(model, "gated_linear_unit", bool, False),
    )
    match name, is_gated:
        case "silu", True:
            return {"swiglu": True}
        case "squared_relu", False:
            return {"squared_relu": True}
        case "gelu", False:
            return {}
    form = "gated" if is_gated else "plain"
    raise ReloomError(
        f"{file}: activation_func is {name} in a {form} MLP, which reloom has no counterpart for."
    )


def _target(node: object) -> str:
    """The last word of the class or function that a node names."""
    target = node.get("_target_") if isinstance(node, dict) else node
    return target.rpartition(".")[2] if isinstance(target, str) else ""
