"""Takes stretches of the course under FSDP2, with torch's own loader and saver."""

import sys

import torch
import torch.distributed.checkpoint as dcp
import transformers.models.llama.modeling_llama  # noqa: F401 (once, before the ranks fork)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.frameworks.resuming import course


def sharded(model, *sizes):
    mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicate", "shard")[-len(sizes) :])
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def step_once(model, optimizer, scheduler, step):
    tokens = course.batch(step, torch.distributed.get_rank(), torch.distributed.get_world_size())
    loss = course.loss_of(model(tokens).logits, tokens)
    loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    return course.mean_over_ranks(loss)


def take(load, has_state, start, stop, save):
    model = sharded(course.untrained(load), torch.distributed.get_world_size())
    scheduler = course.schedule(optimizer := course.adamw(model))
    weights, state = get_state_dict(model, optimizer)
    if has_state:
        dcp.load(
            saved := {"model": weights, "optim": state, "scheduler": scheduler.state_dict()},
            checkpoint_id=load,
        )
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=saved["optim"])
        scheduler.load_state_dict(saved["scheduler"])
    else:
        dcp.load({"model": weights}, checkpoint_id=load)
        optimizer.state.clear()
        for _ in range(start):
            scheduler.step()
    losses = [step_once(model, optimizer, scheduler, step) for step in range(start, stop)]
    if save:
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optim": state, "scheduler": scheduler.state_dict()}, checkpoint_id=save)
    return losses


if __name__ == "__main__":
    course.on_gloo_ranks(int(sys.argv[2]), course.take_stretches, take)
