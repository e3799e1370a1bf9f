"""Functions that test_judge.py runs in Megatron's environment."""

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.utils import unwrap_model

from .harness.training import set_up
from .harness.weights import randomise


def losses(tokens):
    """The loss before each of three steps on one batch."""
    [model], optimizer, _ = set_up()
    randomise(unwrap_model(model), seed=0)
    optimizer.reload_model_params()
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    found = []
    for _ in range(3):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(tokens, positions, None, labels=tokens.roll(-1, 1)).mean()
        loss.backward()
        finalize_model_grads([model])
        optimizer.step()
        found.append(loss.item())
    return found


def stored_weights(file):
    state = torch.load(file)["model"]
    return {name: tensor for name, tensor in state.items() if "_extra_state" not in name}
