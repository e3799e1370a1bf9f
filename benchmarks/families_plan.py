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
SIZES = {
    "kimi_k2": _KIMI_K2,
    "deepseek_v2": _V2_LITE,
    "nemotron_h": _NEMOTRON_3_NANO,
    "gpt_neox": {"use_parallel_residual": False},
    "gemma3": {
        "vision_config": {"hidden_size": 1152, "image_size": 896, "patch_size": 14, "vision_use_head": False}
    },
}


def config_of(name: str) -> dict[str, object]:
    config = transformers.CONFIG_MAPPING["deepseek_v3" if name == "kimi_k2" else name](**SIZES.get(name, {}))
    return config.to_dict() | {"model_type": name, "architectures": [next(iter(FAMILIES[name].classes))]}


print("| Family | Tensors | GB | Seconds | Peak MB |\n|---|---|---|---|---|")
for name in sys.argv[1:] or [
    name for name in LAYOUTS["megatron"].families if FAMILIES[name].fixed["kind"] == "decoder"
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
