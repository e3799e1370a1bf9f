"""What the guides leave to the reader, done in Megatron's environment."""

import os

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.training.checkpointing import save_checkpoint

from tests.frameworks.megatron.harness.training import set_up

TOKENS = torch.arange(100, 108)[None]


def step(model, optimizer):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    model(TOKENS, torch.arange(8)[None], None, labels=TOKENS + 1).mean().backward()
    finalize_model_grads([model])
    optimizer.step()


def train(steps):
    [model], optimizer, _ = set_up()
    for iteration in range(1, steps + 1):
        step(model, optimizer)
        save_checkpoint(iteration, [model], None, None, 0)


def in_a_loop(code, folder):
    os.chdir(folder)
    chunks, optimizer, _ = set_up()
    served = {}
    exec(
        code,
        {
            "chunks": chunks,
            "optimizer": optimizer,
            "hand_over": served.update,
            "train_step": lambda: step(chunks[0], optimizer),
        },
    )
    return served["model.norm.weight"]
