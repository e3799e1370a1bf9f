"""Hugging Face checkpoints of any size, with random weights, written at the speed of a copy."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reloom.containers.safetensors import safetensors_parts
from reloom.families import FAMILIES
from reloom.layouts.shards import shard_files
from reloom.tensor.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT32, DType
from reloom.tensor.lazy import Tensor, Zeros
from reloom.tensor.output import Payload


def hf_shapes(config: Mapping[str, Any], dtype: DType = BFLOAT16) -> dict[str, Tensor]:
    """A placeholder for each tensor of the class that `config` names."""
    family = FAMILIES[config["model_type"]]
    bindings = family.schema.bind(family.structure(config), "hf")
    return {binding.name: Zeros(binding.shape, dtype) for binding in bindings}


def as_block_fp8(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """With the projections quantised as in DeepSeek's files."""
    quantised = dict(tensors)
    for name, tensor in tensors.items():
        if "_proj" in name and "eh_proj" not in name:
            quantised[name] = Zeros(tensor.shape, FLOAT8_E4M3)
            quantised[f"{name}_scale_inv"] = Zeros(tuple(-(-size // 128) for size in tensor.shape), FLOAT32)
    return {
        **config,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }, quantised


def write_hf(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    sparse: bool = False,
    seed: int = 0,
) -> Path:
    """With `sparse`, the values are holes in the files and take no space."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    values = np.random.default_rng(seed).normal(0, 0.05, 1_000_003)
    noise = {dtype: values.astype(dtype).tobytes() for dtype in {tensor.dtype for tensor in tensors.values()}}
    for file in shard_files(
        "model.safetensors", tensors, None, lambda part: safetensors_parts(part, {"format": "pt"})
    ):
        with open(folder / file.name, "wb") as out:
            for part in file.parts:
                if isinstance(part, bytes):
                    out.write(part)
                elif isinstance(part, Payload) and not sparse:
                    out.writelines(_repeated(noise[part.tensor.dtype], len(part)))
            out.truncate(file.size)
    return folder


def _repeated(data: bytes, length: int) -> Iterable[bytes]:
    return (data[: length - start] for start in range(0, length, len(data)))
