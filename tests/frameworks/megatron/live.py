"""What test_live.py runs on Megatron's ranks."""

import sys
from pathlib import Path

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.utils import unwrap_model
from megatron.training.checkpointing import save_checkpoint

from .harness.forward import run_pipeline
from .harness.training import set_up

sys.path.append(str(Path(__file__).parents[3] / "src"))
import reloom


def filled(source, inputs):
    """The outputs; what every rank gets in small buckets; and what the last rank alone gets."""
    chunks, _, _ = set_up()
    reloom.load_into(chunks, source)
    everywhere = list(reloom.stream(chunks, config=source, bucket_size="10kB"))
    last = torch.distributed.get_world_size() - 1
    narrowed = list(reloom.stream(chunks, config=source, rank=last, dtype="bf16"))
    return run_pipeline(unwrap_model(chunks), inputs), cloned(everywhere), cloned(narrowed)


def cloned(pairs):
    return {name: tensor.clone() for name, tensor in pairs}


def refusal(sources):
    """Each rank's message, when it is given its own source."""
    chunks, _, _ = set_up()
    try:
        reloom.load_into(chunks, sources[torch.distributed.get_rank()])
    except reloom.ReloomError as refused:
        return str(refused)
    return None


def stepped(source, tokens):
    """What is streamed before and after an optimizer step. Megatron then saves the model."""
    [model], optimizer, _ = set_up()
    reloom.load_into(model, source)
    optimizer.reload_model_params()
    before = cloned(reloom.stream(model, config=source))
    positions = torch.arange(tokens.shape[1]).expand_as(tokens)
    model(tokens, positions, None, labels=tokens.roll(-1, 1)).mean().backward()
    finalize_model_grads([model])
    optimizer.step()
    save_checkpoint(1, [model], None, None, 0)
    return before, cloned(reloom.stream(model, config=source))
