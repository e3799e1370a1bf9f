"""Megatron-Bridge's run_config.yaml, read as the `args` that Megatron-LM would have."""

import re
from typing import Any

from reloom.containers.text import read_yaml
from reloom.errors import ReloomError
from reloom.layouts.megatron.providers import PROVIDER, PROVIDERS
from reloom.layouts.megatron.settings.spellings import args_from_config
from reloom.storage.location import Location

RUN_CONFIG = "run_config.yaml"

# Other providers keep part of their arithmetic in code that the file does not describe. PROVIDERS has some of them.
_PLAIN_PROVIDER = re.compile(
    r"(Bridge)?(GPT|MLA|(Code)?Llama|Mi[sx]tral|Qwen[23]|DeepSeek|GLM|Kimi|Moonlight|OlMoE|Hybrid|Mamba)\w*"
)
_NOT_PLAIN = re.compile(r"VL|Omni|Llama4|Nemotron|GPTOSS|Qwen35(?!HybridModelConfig)|GLM5|Ministral")
# The functions that build the layers which the settings describe, and nothing else.
_PLAIN_SPECS = {
    "default_layer_spec",
    "local_layer_spec",
    "transformer_engine_layer_spec",
    "get_gpt_decoder_block_spec",
    "get_gpt_layer_with_transformer_engine_spec",
    "get_deepseek_decoder_block_spec",
    "get_transformer_block_with_experimental_attention_variant_spec",
    "get_default_hybrid_stack_spec",
    "transformer_engine_hybrid_stack_spec",
    "qwen35_hybrid_stack_spec",
}
_SPEC_KEYS = ("transformer_layer_spec", "hybrid_stack_spec", "falconh1_stack_spec")


def bridge_args(file: Location) -> dict[str, Any]:
    config = read_yaml(file)
    model = config.get("model")
    if not isinstance(model, dict):
        raise ReloomError(f"{file} has no `model` section.")
    return model_args(model, file)


def model_args(model: dict[str, Any], where: object) -> dict[str, Any]:
    """It takes a provider or a model's config, in the form in which Bridge saves it."""
    if isinstance(nested := model.get("transformer"), dict):  # from Bridge 0.8 on
        model = {key: value for key, value in (nested | model).items() if key != "transformer"}
    provider = _provider(where, model)
    args = args_from_config(model, _target(model.get("activation_func")) or "gelu") | {PROVIDER: provider}
    if "scale_factor" in model:  # the Llama 3.1 providers scale in their own code
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args.pop("scale_factor")}
        args["original_max_position_embeddings"] = args.pop("old_context_len", None)
    return args


def _provider(where: object, model: dict[str, Any]) -> str:
    """Its name in PROVIDERS, by its class or, if that is a plain one, by its layer spec."""
    own = _target(model) or "GPTModelProvider"
    specs = {key: _target(model[key]) for key in _SPEC_KEYS if model.get(key)}
    is_plain = _PLAIN_PROVIDER.fullmatch(own) and not _NOT_PLAIN.search(own)
    known = [
        name for name, each in PROVIDERS.items() if own in map(_target, (*each.classes, each.with_experts))
    ]
    if not known and not is_plain:
        raise ReloomError(f"{where}: reloom does not know what the provider {own} computes.")
    unusual = {key: spec for key, spec in specs.items() if spec not in _PLAIN_SPECS}
    for name in known or [name for name, each in PROVIDERS.items() if not each.classes]:
        if set(unusual.values()) <= set(map(_target, PROVIDERS[name].specs)):
            return name
    key, spec = unusual.popitem()
    raise ReloomError(f"{where}: reloom does not know what the {key} {spec} computes.")


def _target(node: object) -> str:
    """Gives the last word of the class or function that a node names."""
    target = node.get("_target_") if isinstance(node, dict) else node
    return target.rpartition(".")[2] if isinstance(target, str) else ""
