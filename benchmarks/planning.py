"""Inspecting and planning the largest models at full size, from sparse files with their true shapes.

python -m benchmarks.planning
"""

import resource

from benchmarks.measure import RELOOM, gigabytes, measure, scratch
from benchmarks.synthetic import as_block_fp8, hf_shapes, write_hf
from reloom.families import FAMILIES
from reloom.tensor.dtypes import BFLOAT16, BYTE
from reloom.tensor.lazy import Zeros

YARN = {
    "type": "yarn",
    "factor": 40,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
}
DEEPSEEK_V3 |= {"num_hidden_layers": 61, "num_nextn_predict_layers": 1, "num_attention_heads": 128}
DEEPSEEK_V3 |= {
    "kv_lora_rank": 512,
    "n_routed_experts": 256,
    "moe_intermediate_size": 2048,
    "rope_scaling": YARN,
}
GPT_OSS = {"model_type": "gpt_oss", "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880}
GPT_OSS |= {"num_hidden_layers": 36, "num_attention_heads": 64}
QWEN3_NEXT = {
    "model_type": "qwen3_next",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 5120,
}
QWEN3_NEXT |= {
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_experts": 512,
    "moe_intermediate_size": 512,
}


def as_mxfp4(config, tensors):
    """With the experts quantised as in gpt-oss's files."""
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = Zeros((experts, outputs, inputs // 32, 16), BYTE)
        tensors[f"{name}_scales"] = Zeros((experts, outputs, inputs // 32), BYTE)
    return config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors


def with_prediction_layer(config):
    family = FAMILIES[config["model_type"]]
    bindings = family.schema.bind(family.structure(config).changed(prediction_layers=1), "hf")
    return config, {binding.name: Zeros(binding.shape, BFLOAT16) for binding in bindings}


# By name: what makes its config and tensors, and how it is sharded beside TP 2.
MODELS = {
    "DeepSeek-V3, FP8": (
        lambda: as_block_fp8(DEEPSEEK_V3, hf_shapes(DEEPSEEK_V3)),
        "--ep 32 --stage-layers 7,8,8,8,8,8,8,6",
    ),
    "gpt-oss-120b, MXFP4": (lambda: as_mxfp4(GPT_OSS, hf_shapes(GPT_OSS)), "--ep 8 --pp 4"),
    "gpt-oss-120b, bfloat16": (lambda: (GPT_OSS, hf_shapes(GPT_OSS)), "--ep 8 --pp 4"),
    "Qwen3-Next-80B": (lambda: with_prediction_layer(QWEN3_NEXT), "--ep 8 --pp 4"),
}


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    print("| Model | `inspect` | Plan for `megatron` | Plan for `megatron-legacy` |\n|---|---|---|---|")
    for name, (make, sharding) in MODELS.items():
        with scratch() as folder:
            config, tensors = make()
            source = write_hf(folder / "hf", config, tensors, sparse=True)
            plan = ["convert", source, folder / "out", "--dry-run", "--tp", 2, *sharding.split(), "--to"]
            commands = (["inspect", source], [*plan, "megatron"], [*plan, "megatron-legacy"])
            costs = [measure([RELOOM, *command], repeats=1) for command in commands]
            cells = " | ".join(f"{cost.seconds:.1f} s, {cost.megabytes:.0f} MB" for cost in costs)
            print(f"| {name}: {len(tensors):,} tensors, {gigabytes(source):.0f} GB | {cells} |", flush=True)


if __name__ == "__main__":
    main()
