"""Three steps under each wrapper of FSDP, saved by its own code. The losses are those of the next three."""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from tests.frameworks.resuming import course
from tests.frameworks.resuming.under_fsdp import step_once

LINE, SQUARE = (4,), (2, 2)


def mesh_of(sizes):
    return init_device_mesh("cpu", sizes, mesh_dim_names=("ddp", "fsdp")[-len(sizes) :])


def fsdp1(model, sizes=None, **options):
    """Without a mesh it saves ShardedTensors, and with one DTensors."""
    strategy = ShardingStrategy.HYBRID_SHARD if sizes == SQUARE else ShardingStrategy.FULL_SHARD
    return FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([LlamaDecoderLayer]),
        device_id=torch.device("cpu"),
        device_mesh=sizes and mesh_of(sizes),
        sharding_strategy=strategy,
        **options,
    )


def fsdp2(model, sizes):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh_of(sizes))
    return model


def verls_fsdp2(model, sizes):
    from verl.utils.fsdp_utils import apply_fsdp2

    apply_fsdp2(model, {"mesh": mesh_of(sizes)}, {})
    return model


def by_torch(model, optimizer, scheduler, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": state, "scheduler": scheduler.state_dict()}, checkpoint_id=folder)


def as_safetensors(model, optimizer, scheduler, folder):
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    dcp.save(get_model_state_dict(model), storage_writer=writer)


def by_verl(model, optimizer, scheduler, folder, **config):
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    FSDPCheckpointManager(model, optimizer, scheduler, checkpoint_config=config or None).save_checkpoint(
        str(folder), global_step=3
    )


WRAPPERS = {
    "fsdp1": (fsdp1, by_torch),
    "fsdp1-hsdp": (partial(fsdp1, sizes=SQUARE, use_orig_params=True), by_torch),
    "hsdp": (partial(fsdp2, sizes=SQUARE), by_torch),
    "safetensors": (partial(fsdp2, sizes=LINE), as_safetensors),
    "verl": (partial(verls_fsdp2, sizes=LINE), by_verl),
    "verl-hsdp": (partial(verls_fsdp2, sizes=SQUARE), by_verl),
    "verl-fsdp1": (partial(fsdp1, sizes=LINE), by_verl),
    "verl-fsdp1-hsdp": (partial(fsdp1, sizes=SQUARE), by_verl),
}


def take(wrapper, start, save):
    wrap, saver = WRAPPERS[wrapper]
    model = wrap(transformers.AutoModelForCausalLM.from_pretrained(start).train())
    scheduler = course.schedule(optimizer := torch.optim.AdamW(model.parameters(), **course.ADAM))
    for step in range(3):
        step_once(model, optimizer, scheduler, step)
    saver(model, optimizer, scheduler, Path(save))
    return [step_once(model, optimizer, scheduler, step) for step in range(3, 6)]


def main(take):
    sys.modules["verl.workers.engine"] = MagicMock()  # it brings in the data loaders
    import verl.utils.checkpoint.fsdp_checkpoint_manager  # noqa: F401 (once, before the ranks fork)

    course.on_gloo_ranks(4, course.take_stretches, take)


if __name__ == "__main__":
    main(take)
