"""Trains a few steps in Megatron's environment."""

import torch
from megatron.core.distributed import finalize_model_grads

from tests.frameworks.megatron.harness.training import set_up


def train(tokens, steps):
    """Gives each step's loss, and how far two experts of this rank have moved apart."""
    [model], optimizer, _ = set_up()
    losses, inputs = [], tokens[:, :-1].contiguous()
    for _ in range(steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        positions = torch.arange(inputs.shape[1]).expand_as(inputs)
        loss = model(inputs, positions, None, labels=tokens[:, 1:].contiguous()).mean()
        loss.backward()
        finalize_model_grads([model])
        optimizer.step()
        losses.append(loss.item())
    first, second, *_ = (
        value for name, value in model.named_parameters() if ".experts." in name and "fc2" in name
    )
    return losses, (first - second).abs().max().item()
