"""Writes the run_config.yaml from which Megatron-Bridge builds a model."""

from typing import Any

from reloom.layouts.megatron.providers import PROVIDER, provider_of
from reloom.layouts.megatron.providers.base import MODELS
from reloom.layouts.megatron.settings.spellings import config_from_args
from reloom.layouts.megatron.tables.mamba2 import pattern_in
from reloom.model.config import Config

_SPECS = "megatron.core.models.gpt"
_ACTIVATIONS = {
    "silu": "torch.nn.functional.silu",
    "gelu": "torch.nn.functional.gelu",
    "quick_gelu": "megatron.core.fusions.fused_bias_geglu.quick_gelu",
    "fast_gelu": "megatron.core.activations.fast_gelu",
    "squared_relu": "megatron.core.activations.squared_relu",
}
# A model config has these itself, and the other fields in its `transformer`.
_OUTER = """_target_ vocab_size make_vocab_size_divisible_by seq_length share_embeddings_and_output_weights
    hybrid_layer_pattern position_embedding_type rotary_base rotary_percent hf_config vision_config
    image_token_id video_token_id vision_start_token_id vision_end_token_id""".split()  # noqa: SIM905


def run_config(args: Config, dtype: str, has_state: bool = False) -> bytes:
    import yaml

    fields, activation = config_from_args(args)
    fields.pop(PROVIDER, None)
    model = {"_target_": f"{MODELS}.{_class(args)}", **fields, **_layer_spec(args)}
    model |= {"activation_func": _named(_ACTIVATIONS[activation]), "params_dtype": _named(f"torch.{dtype}")}
    if (provider := provider_of(args)).builder:
        outer = {name: model.pop(name) for name in _OUTER if name in model}
        inner = {"_target_": f"{MODELS}.{provider.transformer}", **model}
        model = outer | {"_builder_": f"{MODELS}.{provider.builder}", "transformer": inner}
    # Bridge asks these of a checkpoint before it resumes from it.
    saved = {"save_optim": has_state, "save_rng": False, "fully_parallel_save": True}
    return yaml.safe_dump({"model": model, "checkpoint": saved}).encode()


def _class(args: Config) -> str:
    if (provider := provider_of(args)).classes:
        return (provider.with_experts if args.get("num_experts") else "") or provider.classes[0]
    if pattern_in(args):
        return "hybrid.hybrid_provider.HybridModelProvider"
    return (
        "mla_provider.MLAModelProvider"
        if args.get("multi_latent_attention")
        else "gpt_provider.GPTModelProvider"
    )


def _named(target: str) -> dict[str, Any]:
    return {"_target_": target, "_call_": False}


def _layer_spec(args: Config) -> dict[str, Any]:
    """Bridge's default builds every layer alike."""
    by_layer = {"_partial_": True, "use_transformer_engine": True}
    provider = provider_of(args)
    has_own = provider.classes and not (provider.states_spec or provider.has_plain_layers)
    if has_own or pattern_in(args):
        return {}
    if provider.specs:
        spec = _named(f"{MODELS}.{provider.specs[0]}")
    elif args.get("experimental_attention_variant"):
        module = f"{_SPECS}.experimental_attention_variant_module_specs"
        spec = _named(f"{module}.get_transformer_block_with_experimental_attention_variant_spec")
    elif args.get("multi_latent_attention") and not args.get("q_lora_rank"):  # Megatron's own norms it twice
        spec = {"_target_": f"{MODELS}.deepseek.attention.get_deepseek_decoder_block_spec", **by_layer}
    elif args.get("num_experts"):
        spec = {"_target_": f"{_SPECS}.gpt_layer_specs.get_gpt_decoder_block_spec", **by_layer}
    else:
        return {}
    return {"transformer_layer_spec": spec}
