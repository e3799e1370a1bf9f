"""Stands in for the code on the Hub from which Bridge builds Kimi K2.5's tower.

It has the published names, and must be loaded with the recipe's values. It is given the image's features, and hands
them on.
"""

import json
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from megatron.bridge.models.kimi_vl import modeling_kimi_k25_vl as kimi
from safetensors.torch import load_file

from tests.models import saved


@cache
def _recipe():
    folder = tempfile.TemporaryDirectory()
    with patch.object(torch.distributed, "is_initialized", return_value=False):  # or only rank 0 would save
        path = saved(Path(folder.name), "kimi_k25")
    config = json.loads((file := path / "config.json").read_text())
    tower = config["vision_config"]  # Bridge's model takes this in the place of the run's.
    tower |= {key: value for key, value in config.items() if key.endswith("_token_id")}
    tower["mm_hidden_size"] = config["projection_hidden_size"]
    tower["projector_ln_eps"] = config["projection_layer_norm_eps"]
    file.write_text(json.dumps(config))
    return folder, load_file(path / "model.safetensors")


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

    def forward(self, features, grid=None):
        for name, tensor in self.state_dict(prefix=f"{self.prefix}.").items():
            assert torch.equal(tensor, _recipe()[1][name]), f"{name} has other values"
        return features if grid is None else list(features)


class MoonViT3dPretrainedModel(_Part):
    prefix = "vision_tower"


class PatchMergerMLP(_Part):
    prefix = "mm_projector"


class MoonViT3dEncoder:
    pass


def VisionTowerConfig(config):
    return SimpleNamespace()


ProjectorConfig = VisionTowerConfig

kimi.get_class_from_dynamic_module = lambda name, *_, **__: globals()[name.rpartition(".")[2]]
