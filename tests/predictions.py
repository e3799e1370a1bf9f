"""Gives a saved Qwen3.5 the prediction layer that the published ones have and transformers does not build."""

import re

import torch

from tests.files import editing_json, editing_tensors


def with_prediction_layer(folder):
    generator = torch.Generator().manual_seed(3)
    with editing_tensors(folder) as tensors:
        inner = {
            re.sub(r".*layers\.3\.", "layers.0.", name): t.shape
            for name, t in tensors.items()
            if ".layers.3." in name
        }
        norms = {f"{name}.weight": (24,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        for name, shape in sorted((inner | norms | {"fc.weight": (24, 48)}).items()):
            tensors[f"mtp.{name}"] = torch.randn(shape, generator=generator) * 0.2
    with editing_json(folder / "config.json") as config:
        config.get("text_config", config)["mtp_num_hidden_layers"] = 1
    return folder
