"""Runs a function on forked gloo ranks, which meet through a file and talk over loopback."""

import os
import warnings
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def on_ranks(work, folder, count=2):
    """A rank that waits in vain fails, and does not hang."""

    def one(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = distributed.FileStore(str(folder / "meeting"), count)
        distributed.init_process_group(
            "gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=60)
        )
        work(rank)
        distributed.barrier()

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.multiprocessing.start_processes(one, (), count, start_method="fork")


def sharded(model):
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return model
