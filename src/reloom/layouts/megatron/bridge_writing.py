"""Writes the run_config.yaml from which Megatron-Bridge builds a model."""

from typing import Any

from reloom.layouts.megatron.spellings import config_from_args
from reloom.model.config import Config

_MODELS = "megatron.bridge.models"
_SPECS = "megatron.core.models.gpt"
_ACTIVATIONS = {
    "silu": "torch.nn.functional.silu",
    "gelu": "torch.nn.functional.gelu",
    "quick_gelu": "megatron.core.fusions.fused_bias_geglu.quick_gelu",
    "squared_relu": "megatron.core.activations.squared_relu",
}


def run_config(args: Config, dtype: str) -> bytes:
    import yaml

    fields, activation = config_from_args(args)
    provider = (
        "mla_provider.MLAModelProvider"
        if args.get("multi_latent_attention")
        else "gpt_provider.GPTModelProvider"
    )
    model = {"_target_": f"{_MODELS}.{provider}", **fields, **_layer_spec(args)}
    model |= {"activation_func": _named(_ACTIVATIONS[activation]), "params_dtype": _named(f"torch.{dtype}")}
    return yaml.safe_dump({"model": model}).encode()


def _named(target: str) -> dict[str, Any]:
    return {"_target_": target, "_call_": False}


def _layer_spec(args: Config) -> dict[str, Any]:
    """Bridge's default builds every layer alike."""
    by_layer = {"_partial_": True, "use_transformer_engine": True}
    if args.get("experimental_attention_variant"):
        module = f"{_SPECS}.experimental_attention_variant_module_specs"
        spec = _named(f"{module}.get_transformer_block_with_experimental_attention_variant_spec")
    elif args.get("multi_latent_attention") and not args.get("q_lora_rank"):  # Megatron's own norms it twice
        spec = {"_target_": f"{_MODELS}.deepseek.attention.get_deepseek_decoder_block_spec", **by_layer}
    elif args.get("num_experts"):
        spec = {"_target_": f"{_SPECS}.gpt_layer_specs.get_gpt_decoder_block_spec", **by_layer}
    else:
        return {}
    return {"transformer_layer_spec": spec}
