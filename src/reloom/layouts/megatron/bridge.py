"""Megatron-Bridge's run_config.yaml, read as the `args` that Megatron-LM would have."""

import re
from typing import Any

from reloom.containers.text import read_yaml
from reloom.errors import ReloomError
from reloom.layouts.megatron.spellings import args_from_config
from reloom.storage.location import Location

RUN_CONFIG = "run_config.yaml"

# Other providers, such as Gemma's, keep part of their arithmetic in code that the file does not describe.
_PLAIN_PROVIDER = re.compile(
    r"(Bridge)?(GPT|MLA|(Code)?Llama|Mi[sx]tral|Qwen[23]|DeepSeek|GLM|Kimi|Moonlight)\w*"
)
_NOT_PLAIN = re.compile(r"VL|Omni|Llama4|Nemotron|GPTOSS|Qwen35|Ministral")
# The functions that build the layers which the settings describe, and nothing else.
_PLAIN_SPECS = {
    "default_layer_spec",
    "local_layer_spec",
    "transformer_engine_layer_spec",
    "get_gpt_decoder_block_spec",
    "get_gpt_layer_with_transformer_engine_spec",
    "get_deepseek_decoder_block_spec",
    "get_transformer_block_with_experimental_attention_variant_spec",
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
    if isinstance(nested := model.get("transformer"), dict):  # from Bridge 0.8 on
        model = {key: value for key, value in (nested | model).items() if key != "transformer"}
    if (spec := model.get("transformer_layer_spec")) and _target(spec) not in _PLAIN_SPECS:
        raise ReloomError(
            f"{file}: reloom does not know what the transformer_layer_spec {_target(spec)} computes."
        )
    args = args_from_config(model, _target(model.get("activation_func")) or "gelu")
    if "scale_factor" in model:  # the Llama 3.1 providers scale in their own code
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args.pop("scale_factor")}
        args["original_max_position_embeddings"] = args.pop("old_context_len", None)
    return args


def _target(node: object) -> str:
    """The last word of the class or function that a node names."""
    target = node.get("_target_") if isinstance(node, dict) else node
    return target.rpartition(".")[2] if isinstance(target, str) else ""
