"""Planning a full-size model of each family for Megatron, from sparse files with its true shapes.

python -m benchmarks.families_plan [FAMILY...]

A config is the default of transformers' class, with the sizes of a published model where the default is none.
"""

import sys

import transformers

from benchmarks.measure import RELOOM, gigabytes, measure, scratch
from benchmarks.synthetic import hf_shapes, write_hf
from reloom.families import FAMILIES
from reloom.layouts.registry import LAYOUTS

_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
_KIMI_K2 = {
    "vocab_size": 163_840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
}
_KIMI_K2 |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
_KIMI_K2 |= {
    "rope_theta": 50_000.0,
    "rope_scaling": _YARN | {"factor": 64.0, "beta_fast": 1.0, "beta_slow": 1.0},
}
_V2_LITE = {
    "hidden_size": 2048,
    "intermediate_size": 10_944,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
}
_V2_LITE |= {
    "q_lora_rank": None,
    "moe_intermediate_size": 1408,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
}
_NEMOTRON_3_NANO = {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
_NEMOTRON_3_NANO |= {
    "hidden_size": 2688,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
}
_NEMOTRON_3_NANO |= {
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
_K_EXAONE = {
    "hidden_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
_K_EXAONE |= {"num_experts": 128, "moe_intermediate_size": 2048, "head_dim": 128}
_LING_1T = {"hidden_size": 8192, "num_hidden_layers": 80, "num_key_value_heads": 8, "head_dim": 128}
_LING_1T |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
_LING_1T |= {"n_group": 8, "topk_group": 4, "first_k_dense_replace": 4}
_T5_XXL = {"d_model": 4096, "d_ff": 10_240, "num_layers": 24, "num_heads": 64}
# Of the families that transformers lacks, the one whose config has the same keys.
_TWINS = {
    "kimi_k2": "deepseek_v3",
    "mimo": "qwen2",
    "bailing_moe": "sarvam_moe",
    "bailing_moe_v2": "sarvam_moe",
}
_QWEN4_INDEX = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_QWEN4_INDEX |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
SIZES = {
    "kimi_k2": _KIMI_K2,
    "deepseek_v2": _V2_LITE,
    "nemotron_h": _NEMOTRON_3_NANO,
    "ministral3": {
        "rope_parameters": _YARN | {"factor": 64.0, "rope_theta": 1e6, "llama_4_scaling_beta": 0.0}
    },
    "exaone_moe": _K_EXAONE,
    "falcon_h1": {"mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "t5": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} | _T5_XXL,
    "mt5": _T5_XXL,
    "bailing_moe_v2": _LING_1T,
    "bailing_moe": _LING_1T,
    "gpt_neox": {"use_parallel_residual": False},
    "qwen4_exp_text": _QWEN4_INDEX,
    "qwen4_exp": {"text_config": _QWEN4_INDEX},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma3": {
        "vision_config": {"hidden_size": 1152, "image_size": 896, "patch_size": 14, "vision_use_head": False}
    },
}


def config_of(name: str) -> dict[str, object]:
    config = transformers.CONFIG_MAPPING[_TWINS.get(name, name)](**SIZES.get(name, {})).to_dict()
    if name.startswith("bailing"):
        config["num_experts"] = config.pop("n_routed_experts")
    return config | {"model_type": name, "architectures": [next(iter(FAMILIES[name].classes))]}


print("| Family | Tensors | GB | Seconds | Peak MB |\n|---|---|---|---|---|")
for name in sys.argv[1:] or [
    name for name in LAYOUTS["megatron"].families if FAMILIES[name].fixed["kind"] != "encoder"
]:
    with scratch() as folder:
        config = config_of(name)
        tensors = hf_shapes(config)
        source = write_hf(folder / "hf", config, tensors, sparse=True)
        cost = measure(
            [RELOOM, "convert", source, folder / "out", "--to", "megatron", "--dry-run"], repeats=1
        )
        print(
            f"| `{name}` | {len(tensors):,} | {gigabytes(source):.0f} | {cost.seconds:.1f} | {cost.megabytes:.0f} |",
            flush=True,
        )
