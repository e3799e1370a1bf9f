"""The run that every framework takes a stretch of: its data, its optimizer's settings and its schedule."""

import json
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch

VOCABULARY, BATCH, LENGTH, STEPS = 96, 12, 8, 60
ADAM = {"lr": 0.01, "betas": (0.85, 0.97), "eps": 1e-6, "weight_decay": 0.1}
MUON = {"lr": 0.04, "momentum": 0.9, "weight_decay": 0.025}  # Megatron has one product of rate and decay.


def batch(step, rank=0, ranks=1):
    """This rank's sequences. Each counts up by a stride of its own, which a model can learn."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=generator)
    strides = torch.randint(1, 4, (BATCH, 1), generator=generator)
    return ((starts + strides * torch.arange(LENGTH)) % VOCABULARY).chunk(ranks)[rank]


def loss_of(logits, tokens):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten())


def adamw(model, **more):
    return torch.optim.AdamW(groups_of(model, Plan()), **ADAM, **more)


@dataclass(frozen=True)
class Plan:
    """How a run departs from AdamW on every parameter in float32."""

    muon: bool = False
    bf16: bool = False
    embedding_lr: float | None = None  # The head has it too.
    frozen: str | None = None  # a pattern of names
    lora_on: str | None = None  # the base's folder
    has_empty_group: bool = False  # Trainer has one where nothing is spared from decay.
    forgets: bool = False  # The optimizer's state is thrown away once it has been loaded.


def groups_of(model, plan):
    """They are in the order in which reloom gives Megatron's."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    vectors = [p for p in trained.values() if p.ndim == 1]
    ends = [p for name, p in trained.items() if re.search("embed|lm_head", name) and p.ndim > 1]
    matrices = [p for name, p in trained.items() if p.ndim > 1]
    if plan.muon or plan.embedding_lr:
        inner = {"params": [p for p in matrices if not any(p is end for end in ends)]}
        groups = [
            inner | (MUON if plan.muon else {}),
            {"params": ends, "lr": plan.embedding_lr or ADAM["lr"]},
        ]
    else:
        groups = [{"params": matrices}]
    return groups + ([{"params": vectors, "weight_decay": 0.0}] if vectors or plan.has_empty_group else [])


def optimizers_for(model, plan):
    groups = groups_of(model, plan)
    if not plan.muon:
        return [torch.optim.AdamW(groups, **ADAM)]
    return [Float32Muon(groups[:1]), torch.optim.AdamW(groups[1:], **ADAM)]


class Float32Muon(torch.optim.Muon):
    """In bfloat16, Newton-Schulz would turn the least difference of two gradients into one of a hundredth."""

    def step(self, closure=None):
        with patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            return super().step(closure)


def planned(model, plan):
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= not (plan.frozen and re.search(plan.frozen, name))
    return model


def logits_of(model, tokens, config=None):
    """A vision model is given a picture in the place of each sequence's first tokens."""
    config = config or model.config
    if not hasattr(config, "vision_config"):
        return model(tokens).logits
    side, tokens = config.vision_config.image_size, tokens.clone()
    pictures = torch.sin(tokens[:, :1] * torch.arange(3 * side * side)).view(-1, 3, side, side)
    tokens[:, : config.mm_tokens_per_image] = config.image_token_id
    return model(input_ids=tokens, pixel_values=pictures).logits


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
