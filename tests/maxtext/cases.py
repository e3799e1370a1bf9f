"""Tiny models of each family that MaxText has, within what its flags can express."""

import torch

from tests.models import YARN, build, saved
from tests.predictions import with_prediction_layer

_GEMMA = {"rms_norm_eps": 1e-6}
_GEMMA3 = _GEMMA | {"sliding_window_pattern": 6}
_LATENT = {"kv_lora_rank": 12}  # Four devices must divide it.
_DEEPSEEK = _LATENT | {"q_lora_rank": 28, "rope_scaling": YARN | {"mscale": 0.6, "mscale_all_dim": 0.6}}

CASES = {
    "llama": ("llama", {}),
    "llama3": ("llama3", {}),
    "llama-tied": ("llama-tied", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {"rope_scaling": YARN}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": []}),
    "gemma2": ("gemma2", _GEMMA),
    "gemma3_text": ("gemma3_text", _GEMMA3 | {"num_hidden_layers": 14}),
    "gemma3_text-27b": ("gemma3_text", _GEMMA3 | {"num_hidden_layers": 6, "query_pre_attn_scalar": 6}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK),
    "deepseek_v3-direct": (
        "deepseek_v3-direct",
        _LATENT | {"first_k_dense_replace": 2, "n_group": 1, "topk_group": 1},
    ),
    "deepseek_v3-mtp": ("deepseek_v3", _DEEPSEEK),
    "gpt_oss": ("gpt_oss", {}),
}


def source(folder, case, **more):
    """A tied embedding holds only values that survive MaxText's rounding to bfloat16."""
    recipe, settings = CASES[case]
    if case.endswith("mtp"):
        with_prediction_layer(saved(folder, recipe, **settings | more))
        return folder
    model = build(recipe, **settings | more)
    if model.config.tie_word_embeddings:
        scale = model.config.hidden_size**0.5 if "gemma" in case else 1
        table = model.get_input_embeddings().weight.data
        table.copy_((table * scale).to(torch.bfloat16).float() / scale)
    model.save_pretrained(folder)
    return folder
