"""Tiny models that llama.cpp can run: recipes of tests/models.py, with what it has no key for changed."""

import json

import peft
import torch

from tests.gguf.vocabularies import QWEN2, byte_level, split_by
from tests.models import BRIDGE_RECIPES, DECODER, LLAMA3, YARN, build, randomised

_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "head_dim": 16, "rms_norm_eps": 1e-6}
_SIX_LAYERS = {"num_hidden_layers": 6}
_MAMBA = {"ssm_state_size": 6}
_LONGROPE = {"rope_type": "longrope", "long_factor": [1.5, 2.0, 3.5], "short_factor": [1.1, 1.3, 1.7]}
_EVEN = {"head_dim": 6, "partial_rotary_factor": 1.0}
_BUCKETS = {"relative_attention_num_buckets": 32}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.7,
}

# Each has a recipe, and settings in place of the recipe's.
CASES = {
    "llama": ("llama", {}),
    "llama-tied": ("llama-tied", {}),
    "llama-bias": ("llama-bias", {}),
    "llama-linear": ("llama-linear", {}),
    "llama3": (
        "llama3",
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 40, "high_freq_factor": 5.0}},
    ),
    "llama-yarn": ("llama-tied", {"rope_scaling": YARN | {"attention_factor": 1.4}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 4, "num_hidden_layers": 5}),
    "granite": ("granite", {}),
    "phi3": ("phi3", {"hidden_size": 32}),
    "phi3-longrope": ("phi3", _EVEN | {"rope_scaling": _LONGROPE, "original_max_position_embeddings": 16}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"rope_scaling": YARN}),
    "qwen3_moe": ("qwen3_moe", {"mlp_only_layers": []}),
    "qwen3_next": ("qwen3_next", _DELTA | {"mlp_only_layers": []}),
    "qwen3_5_text": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _DELTA),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 8}),
    "gemma2-rescaled": ("gemma2", {}),
    "gemma3_text": ("gemma3_text", _SIX_LAYERS | {"query_pre_attn_scalar": 8}),
    "gemma3_text-rescaled": ("gemma3_text", _SIX_LAYERS | {"final_logit_softcapping": 3.0}),
    "gemma4_text": ("gemma4_text", {"vocab_size_per_layer_input": 101, "num_kv_shared_layers": 3}),
    "gemma4_text-experts": ("gemma4_text-experts", {"final_logit_softcapping": None}),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0, "rope_scaling": YARN}),
    "deepseek_v2": ("deepseek_v2", {"topk_method": "greedy"}),
    "deepseek_v3": ("deepseek_v3", {"rope_scaling": YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}}),
    "deepseek_v3-direct": ("deepseek_v3-direct", {}),
    "glm4_moe": ("glm4_moe", {}),
    "nemotron_h": ("nemotron_h", _MAMBA),
    "nemotron_h-experts": ("nemotron_h-experts", _MAMBA),
    "nemotron_h-latent": ("nemotron_h-latent", _MAMBA),
    # These three have no architecture of their own.
    "seed_oss": ("seed_oss", {}),
    "hy_v3": ("hy_v3", {}),
    "glm4_moe_lite": ("glm4_moe_lite", {}),
    "gpt2": ("gpt2", {}),
    "bert": ("bert", {}),
    "t5": ("t5", _BUCKETS),
    "t5-untied": ("t5-untied", {}),
    "mt5": ("mt5-deeper", {"num_decoder_layers": 3}),
}


def model_of(case, **more):
    recipe, settings = CASES.get(case, (case, {}))
    if recipe == "granite":
        return randomised("GraniteForCausalLM", **(DECODER | MULTIPLIERS | more))
    model = build(recipe, **(settings | more))
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):  # Only a bfloat16 comes back exactly from its exponential.
            tensor.copy_(tensor.to(torch.bfloat16))
    return model


def saved_case(folder, case, **more):
    (model := model_of(case, **more)).save_pretrained(folder)
    return model


def with_tokenizer(folder, tokenizer=None, case="llama-tied", rows=1000, **more):
    model = saved_case(folder, case, vocab_size=rows, **more)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return model


def hard_rows(columns=256):
    """Gives rows on which quantisers take their rare branches, and ordinary ones."""
    generator = torch.Generator().manual_seed(3)
    rows = torch.randn(64, columns, generator=generator)
    rows[:8] *= torch.tensor([0, 1e-40, 1e-20, 1e-12, 1e-7, 1e-5, 300, 1e4])[:, None]
    rows[8], rows[9], rows[10], rows[11] = 0.5, -0.5, rows[10].abs() + 1, -rows[11].abs() - 1
    rows[12:16] = rows[12:16].round()
    rows[16:24] *= torch.rand(8, columns, generator=generator) < 0.05
    rows[24:32] *= (10 ** (-9 * torch.rand(8, columns // 16, generator=generator))).repeat_interleave(16, 1)
    rows[32:40] = rows[32:40] ** 5 / 100
    rows[40:44] = rows[40:44] * 1e-6 - 1
    return rows


_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# Each has a case, and peft's settings.
ADAPTERS = {
    "plain": ("llama", {"target_modules": ["q_proj", "k_proj", "down_proj", "lm_head"]}),
    "rslora": ("llama-tied", {"use_rslora": True}),
    "patterns": ("qwen3", {"rank_pattern": {"v_proj": 5, "up_proj": 2}, "alpha_pattern": {"q_proj": 11}}),
    "fused": ("phi3", {"rank_pattern": {"qkv_proj": 2}}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
    "experts": ("qwen3_moe", {"target_modules": ["o_proj"], "target_parameters": _EXPERTS}),
    "reordered": ("qwen3_5_text", {}),
    "regrouped": ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "q_proj"]}),
    "rescaled": ("gemma2-rescaled", {}),
}


def saved_adapter(folder, name, **more):
    """Saves `base` and `adapter` in `folder`, and gives the adapted model."""
    case, settings = ADAPTERS[name]
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 4, "target_modules": "all-linear"} | settings | more)
    model, generator = (
        peft.get_peft_model(saved_case(folder / "base", case), config),
        torch.Generator().manual_seed(4),
    )
    for name, tensor in model.state_dict().items():
        if "lora_" in name:
            tensor.copy_(torch.randn(tensor.shape, generator=generator) * 0.15)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model.eval()


SIDE = 168
MARKERS = [
    "<|vision_start|>",
    "<|image_pad|>",
    "<|vision_end|>",
    "<start_of_image>",
    "<image>",
    "<end_of_image>",
]
_PATCHES = {"patch_size": 14, "num_position_embeddings": 144}
# Each has settings in place of those of its text, and of its tower.
TOWERS = {
    "gemma3": (_SIX_LAYERS | {"sliding_window": 32}, {"image_size": SIDE, "patch_size": 28}),
    "qwen2_5_vl": ({}, {"patch_size": 14, "window_size": 112}),
    "qwen3_vl": ({"rope_scaling": {"rope_type": "default", "mrope_section": [4, 4, 4]}}, _PATCHES),
    "qwen3_vl_moe": (
        {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 4, 4]}},
        _PATCHES | {"depth": 3, "deepstack_visual_indexes": [1, 2]},
    ),
    "qwen3_5": (_DELTA | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}, _PATCHES),
    "qwen3_5_moe": (
        _DELTA | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
        _PATCHES,
    ),
}


def saved_tower(folder, case):
    """Gives the model, its tokenizer and its image processor's settings."""
    tokenizer, usual = byte_level(split_by(QWEN2)), BRIDGE_RECIPES[case][1]
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    keys = ["vision_start_token_id", "image_token_id", "vision_end_token_id"]
    keys += ["boi_token_index", "image_token_index", "eoi_token_index"]
    ids = {
        key: n for key, n in zip(keys, tokenizer.convert_tokens_to_ids(MARKERS), strict=True) if key in usual
    }
    text, tower = (
        usual["text_config"] | TOWERS[case][0] | {"vocab_size": 1000},
        usual["vision_config"] | TOWERS[case][1],
    )
    model = model_of(case, text_config=text, vision_config=tower, **ids)
    for name, tensor in model.state_dict().items():
        if "patch_embed" in name:
            tensor *= 0.1
    colours = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    for each in model, tokenizer:
        each.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(colours))
    return model, tokenizer, colours
