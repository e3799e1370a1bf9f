"""The run that every framework takes a stretch of: its data, its optimizer's settings and its schedule."""

import json
import os
import sys
import tempfile
from pathlib import Path

import torch

VOCABULARY, BATCH, LENGTH, STEPS = 96, 12, 8, 60
ADAM = {"lr": 0.01, "betas": (0.85, 0.97), "eps": 1e-6, "weight_decay": 0.1}


def batch(step, rank=0, ranks=1):
    """This rank's sequences. Each counts up by a stride of its own, which a model can learn."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
    strides = torch.randint(1, 4, (BATCH, 1), generator=generator)
    return ((starts + strides * torch.arange(LENGTH)) % VOCABULARY).chunk(ranks)[rank]


def loss_of(logits, tokens):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())


def adamw(model, **more):
    matrices, vectors = ([p for p in model.parameters() if (p.ndim == 1) == flat] for flat in (False, True))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], **ADAM, **more)


def schedule(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)


def untrained(folder):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    ).train()


def with_lora(folder, **settings):
    import peft
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=3, lora_alpha=20, target_modules="all-linear", task_type="CAUSAL_LM", **settings
    )
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config).train()


def mean_over_ranks(loss, group=None):
    total = loss.detach().clone()
    torch.distributed.all_reduce(total, group=group)
    return total.item() / torch.distributed.get_world_size(group)


def take_stretches(take):
    """Calls `take` with each stretch in the file that the command line names, and records the losses beside it."""
    file = Path(sys.argv[1])
    losses = [take(**stretch) for stretch in json.loads(file.read_text())]
    if int(os.environ.get("RANK", "0")) == 0:
        file.with_suffix(".losses").write_text(json.dumps(losses))


def on_gloo_ranks(count, work, *arguments):
    """The ranks meet through a file and talk over loopback."""

    def one(rank, meeting):
        os.environ |= {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
        torch.distributed.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=count)
        work(*arguments)
        torch.distributed.barrier()

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(one, (meeting,), count, start_method="fork")
