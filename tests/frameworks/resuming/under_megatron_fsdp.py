"""Starts the course under Megatron-FSDP, which saves in its own format."""

import faulthandler
import os

import torch
from megatron.core.transformer.module import Float16Module, MegatronModule
from megatron.training import global_vars
from torch.distributed import DeviceMesh

from tests.frameworks.megatron.harness.training import set_up, start
from tests.frameworks.megatron.harness.weights import randomise
from tests.frameworks.resuming import under_megatron


class InFloat32(Float16Module):
    """Megatron's saver counts on the wrapper of a run in half precision."""

    def __init__(self, chunk):
        MegatronModule.__init__(self, chunk.config)
        self.module = chunk

    def forward(self, **inputs):
        return self.module(**inputs)


def _random_and_wrapped(chunks):
    for chunk in chunks:
        randomise(chunk, seed=0)
    return [chunk if chunk.config.bf16 else InFloat32(chunk) for chunk in chunks]


def _count_like_fused_adam(chained):
    """torch's Adam keeps nothing for a rank's empty shards, and the ranks would then save different keys."""

    def count(optimizer, *_):
        for group in optimizer.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                optimizer.state[parameter]["step"].fill_(group["step"])

    for optimizer in (one.optimizer for one in getattr(chained, "chained_optimizers", [chained])):
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            empty = {kind: torch.zeros_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter] = {"step": torch.tensor(0.0), **empty}
        optimizer.register_step_post_hook(count)


def take(flags, save_at, stop):
    """The losses of the steps after the save."""
    del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
    from_group = DeviceMesh.from_group
    DeviceMesh.from_group = lambda groups, device_type, **more: from_group(groups, "cpu", **more)
    start(flags)
    faulthandler.dump_traceback_later(120, exit=True)  # ranks that disagree wait for each other
    global_vars.get_run_config().ddp.gradient_reduce_div_fusion = False  # gloo cannot scale while it sums
    global_vars.get_run_config().model.pre_wrap_hooks.append(_random_and_wrapped)
    run = set_up()
    _count_like_fused_adam(run[1])
    under_megatron.take_steps(*run, 0, save_at, save=True)
    return under_megatron.take_steps(*run, save_at, stop, save=False)
