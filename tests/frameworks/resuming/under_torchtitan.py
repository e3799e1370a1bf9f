"""torchtitan's own models, optimizer and scheduler load each checkpoint, take a step, and save again."""

import sys
from unittest.mock import MagicMock

import torch
import torch.distributed.checkpoint as dcp

from tests.frameworks.resuming import course

# For data, logging and GPU kernels. Importing any of its models imports these.
for _name in ("datasets", "datasets.distributed", "torch.utils.tensorboard", "torchtitan.models.moe.kernels"):
    sys.modules[_name] = MagicMock()

from torchtitan.components.checkpoint import ModelWrapper  # noqa: E402
from torchtitan.components.lr_scheduler import LRSchedulersContainer  # noqa: E402
from torchtitan.components.optimizer import OptimizersContainer  # noqa: E402
from torchtitan.models import deepseek_v3, llama3, qwen3  # noqa: E402
from torchtitan.models.moe import MoEArgs  # noqa: E402

MODELS = {
    "llama": (llama3.Transformer, llama3.TransformerModelArgs),
    "qwen3": (qwen3.Qwen3Model, qwen3.Qwen3ModelArgs),
    "deepseek_v3": (deepseek_v3.DeepSeekV3Model, deepseek_v3.DeepSeekV3ModelArgs),
}


def take(kind, settings, load, save):
    if "moe_args" in settings:
        settings["moe_args"] = MoEArgs(
            **settings["moe_args"], score_before_experts=False, use_grouped_mm=False
        )
    arguments = MODELS[kind][1](**settings)
    arguments.moe_impl = "standard"  # which its trainer takes from the job's config
    model = MODELS[kind][0](arguments)
    optimizers = OptimizersContainer([model], torch.optim.AdamW, {"lr": 0.5})
    schedulers = LRSchedulersContainer(optimizers, lambda step: 1.0)
    wrapper = ModelWrapper(model)
    states = {"optimizer": optimizers, "lr_scheduler": schedulers}
    dcp.load(loaded := wrapper.state_dict() | states, checkpoint_id=load, no_dist=True)
    wrapper.load_state_dict({name: loaded[name] for name in wrapper.state_dict()})
    loss = course.loss_of(model(tokens := course.batch(1)), tokens)
    loss.backward()
    optimizers.step()
    schedulers.step()
    dcp.save(wrapper.state_dict() | states, checkpoint_id=save, no_dist=True)
    return loss.item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    histc = torch.histc  # which counts whole numbers only on a GPU
    torch.histc = lambda values, **bins: histc(values.float(), **bins).long()
    course.take_stretches(take)
