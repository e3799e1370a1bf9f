"""What test_live_fsdp.py runs on four ranks: a transformers model under FSDP2, streamed and saved after a step."""

import os
import sys
from pathlib import Path

import peft
import torch
import transformers
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reloom

MLP = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}


def sharded(source, form):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    layers = model.model.layers
    both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    mesh = both if form == "hsdp" else init_device_mesh("cpu", (4,))
    if form == "tp":
        mesh = both["dp"]
        for layer in layers:
            parallelize_module(layer.mlp, both["tp"], MLP)
    if form == "lora":
        torch.manual_seed(0)
        config = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    for part in (*layers, model):
        fully_shard(part, mesh=mesh)
    return model


def run(source, form, out):
    model, tokens = sharded(source, form), torch.arange(3, 27).view(2, 12)
    before = dict(reloom.stream(model, bucket_size="10kB"))
    model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1, foreach=False).step()
    with torch.no_grad():
        logits = model(tokens).logits  # which leaves the root's parameters gathered
    after = dict(reloom.stream(model, bucket_size="10kB"))
    reloom.convert(model, out / "saved", check=True)
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    found = {"before": before, "after": after, "whole": whole, "tokens": tokens, "logits": logits}
    torch.save(found, out / f"{distributed.get_rank()}.pt")


def on_rank(rank, work, cases):
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", store=distributed.FileStore(str(work / "meeting"), 4), rank=rank, world_size=4
    )
    for case in cases:
        recipe, form = case.split(":")
        (work / case).mkdir(exist_ok=True)
        run(work / recipe, form, work / case)
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    transformers.logging.disable_progress_bar()
    torch.multiprocessing.start_processes(on_rank, (Path(sys.argv[1]), sys.argv[2:]), 4, start_method="fork")
