"""Takes stretches of the course under FSDP2, with torch's own loader and saver."""

import sys

import torch
import torch.distributed.checkpoint as dcp
import transformers.models.llama.modeling_llama  # noqa: F401 (once, before the ranks fork)
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.frameworks.resuming import course


def sharded(model, *sizes, **policy):
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicate", "shard")[-len(sizes) :])
    layers = [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**policy))
    return model


def step_once(model, optimizer, scheduler, step):
    return step_all(model, [optimizer], [scheduler], step)


def step_all(model, optimizers, schedulers, step):
    tokens = course.batch(step, torch.distributed.get_rank(), torch.distributed.get_world_size())
    loss = course.loss_of(course.logits_of(model, tokens), tokens)
    loss.backward()
    for each in (*optimizers, *schedulers):
        each.step()
    model.zero_grad()
    return course.mean_over_ranks(loss)


def take(load, has_state, start, stop, save, plan=None):
    plan = course.Plan(**plan or {})
    model = course.planned(course.with_lora(plan.lora_on) if plan.lora_on else course.untrained(load), plan)
    policy = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32} if plan.bf16 else {}
    model = sharded(model, torch.distributed.get_world_size(), **policy)
    optimizers = course.optimizers_for(model, plan)
    schedulers = list(map(course.schedule, optimizers))
    options = StateDictOptions(ignore_frozen_params=bool(plan.lora_on), strict=not plan.lora_on)

    def state():
        weights, optim = get_state_dict(model, optimizers, options=options)
        positions = [scheduler.state_dict() for scheduler in schedulers]
        return {"model": weights, "optim": optim, "scheduler": positions if plan.muon else positions[0]}

    if has_state:
        dcp.load(saved := state(), checkpoint_id=load)
        set_state_dict(
            model,
            optimizers,
            model_state_dict=saved["model"],
            optim_state_dict=saved["optim"],
            options=options,
        )
        for scheduler, position in zip(
            schedulers, saved["scheduler"] if plan.muon else [saved["scheduler"]], strict=True
        ):
            scheduler.load_state_dict(position)
    elif not plan.lora_on:
        dcp.load({"model": state()["model"]}, checkpoint_id=load)
    for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
        if plan.forgets or not has_state:
            optimizer.state.clear()
        for _ in range(0 if has_state else start):
            scheduler.step()
    losses = [step_all(model, optimizers, schedulers, step) for step in range(start, stop)]
    if save:
        dcp.save(state(), checkpoint_id=save)
    return losses


if __name__ == "__main__":
    course.on_gloo_ranks(int(sys.argv[2]), course.take_stretches, take)
