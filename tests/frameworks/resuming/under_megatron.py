"""Takes a stretch of the course on one of Megatron's ranks, with Megatron's own loader, schedule and saver."""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config
from megatron.training import global_vars
from megatron.training.checkpointing import save_checkpoint

from tests.frameworks.megatron.harness.training import set_up
from tests.frameworks.resuming import course


def take(has_state, start, stop, save):
    chunks, optimizer, scheduler = set_up()
    get_model_config(chunks[0]).finalize_model_grads_func = finalize_model_grads
    peers = parallel_state.get_data_parallel_group()
    scheduler.step(0 if has_state else start * course.BATCH)
    losses = []
    for step in range(start, stop):
        tokens = course.batch(step, peers.rank(), peers.size())
        for chunk in chunks:
            chunk.zero_grad_buffer()
        optimizer.zero_grad()
        found = _forward_and_backward(chunks, tokens)
        optimizer.step()
        scheduler.step(course.BATCH)
        losses += [course.mean_over_ranks(loss, peers) for loss in found]
    if save:
        for progress in (global_vars.get_args(), global_vars.get_train_state()):
            progress.iteration, progress.consumed_train_samples = stop, stop * course.BATCH
        save_checkpoint(stop, chunks, optimizer, scheduler, 0)
    return losses


def _forward_and_backward(chunks, tokens):
    def loss_of(logits):
        loss = course.loss_of(tensor_parallel.gather_from_tensor_model_parallel_region(logits), tokens)
        return loss, loss.detach().clone()

    def forward(_, model):
        return model(tokens, torch.arange(course.LENGTH).expand_as(tokens), None), loss_of

    return get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=chunks,
        num_microbatches=1,
        seq_length=course.LENGTH,
        micro_batch_size=len(tokens),
        forward_only=False,
    )
