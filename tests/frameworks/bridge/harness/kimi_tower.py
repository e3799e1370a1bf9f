"""Stands in for the code on the Hub from which Bridge builds Kimi K2.5's tower.

It has the tensors that transformers saves for the recipe, and transformers' own loader and tower compute with them.
"""

import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from megatron.bridge.models.kimi_vl import modeling_kimi_k25_vl as kimi
from safetensors.torch import load_file, save_file

from tests.models import loaded, saved


@cache
def _recipe():
    folder = tempfile.TemporaryDirectory()
    with patch.object(torch.distributed, "is_initialized", return_value=False):  # or only rank 0 would save
        return folder, load_file(saved(Path(folder.name), "kimi_k25") / "model.safetensors")


def published_folder():
    return _recipe()[0].name


class _Part(torch.nn.Module):
    dtype = torch.float32

    def __init__(self, config):
        super().__init__()
        for name, tensor in _recipe()[1].items():
            first, *way, last = name.split(".")
            if first == self.prefix:
                module = self
                for step in way:
                    if not hasattr(module, step):
                        module.add_module(step, torch.nn.Module())
                    module = getattr(module, step)
                module.register_parameter(last, torch.nn.Parameter(torch.zeros_like(tensor)))


class MoonViT3dPretrainedModel(_Part):
    prefix = "vision_tower"

    def forward(self, pixels, grid):
        return self.state_dict(prefix=f"{self.prefix}."), pixels, grid


class PatchMergerMLP(_Part):
    prefix = "mm_projector"

    def forward(self, handed):
        (tower, pixels, grid), (folder, tensors) = handed, _recipe()
        own = {**tensors, **tower, **self.state_dict(prefix=f"{self.prefix}.")}
        (file := Path(folder.name, "model.safetensors")).unlink()
        save_file({name: tensor.clone() for name, tensor in own.items()}, file)
        return list(loaded(folder.name).model.get_image_features(pixels, grid).pooler_output)


class MoonViT3dEncoder:
    pass


def VisionTowerConfig(config):
    return SimpleNamespace()


ProjectorConfig = VisionTowerConfig

kimi.get_class_from_dynamic_module = lambda name, *_, **__: globals()[name.rpartition(".")[2]]
