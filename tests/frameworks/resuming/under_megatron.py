"""Takes a stretch of the course on one of Megatron's ranks, with Megatron's own loader, schedule and saver."""

import re
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer import FP32Optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config
from megatron.training import global_vars
from megatron.training.checkpointing import save_checkpoint

from tests.frameworks.megatron.harness.training import set_up
from tests.frameworks.resuming import course


def take(has_state, start, stop, save, frozen=None, remainders=False):
    def freeze(chunk):
        for name, parameter in chunk.named_parameters():
            parameter.requires_grad &= not (frozen and re.search(frozen, name))

    with loading_torchs_adam() if has_state else nullcontext():
        chunks, optimizer, scheduler = set_up(freeze)
    scheduler.step(0 if has_state else start * course.BATCH)
    with saving_remainders() if remainders else nullcontext():
        return take_steps(chunks, optimizer, scheduler, start, stop, save)


def restored():
    """The rates of the next steps, and the loss scale after each if none overflows."""
    with loading_torchs_adam():
        _, optimizer, scheduler = set_up()
    scaler, rates = optimizer.chained_optimizers[0].grad_scaler, []
    scales = [scaler.update(False) or scaler.scale.item() for _ in range(3)]
    for _ in range(course.STEPS // 2):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(course.BATCH)
    return rates, scales


@contextmanager
def saving_remainders():
    """Transformer Engine's Adam needs CUDA, so this gives Megatron's saver the low halves that it would keep."""
    states_of = DistributedOptimizer._get_main_param_and_optimizer_states

    def with_remainders(self, parameter):
        states = states_of(self, parameter)
        return states | {"param": states["param"].detach().view(torch.int16)[::2].contiguous()}

    with patch.object(DistributedOptimizer, "_get_main_param_and_optimizer_states", with_remainders):
        yield


def take_steps(chunks, optimizer, scheduler, start, stop, save):
    get_model_config(chunks[0]).finalize_model_grads_func = finalize_model_grads
    peers = parallel_state.get_data_parallel_group()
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


@contextmanager
def loading_torchs_adam():
    """Without a fused Adam, Megatron cannot load any state, its own included: it reads the step of an optimizer
    that has none yet, and then has all parameters count in one tensor."""
    state_dict, optimizers = DistributedOptimizer.state_dict, set()

    def with_a_step(self):
        optimizers.add(self)
        for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
            empty = {kind: torch.zeros_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state.setdefault(parameter, {"step": torch.tensor(0.0), **empty})
        return state_dict(self)

    def counting_from_the_group(self, saved, load=FP32Optimizer.load_state_dict):
        """A fused Adam counts its steps in each group, and torch's in each parameter's state."""
        if "step" in (group := saved["param_groups"][0]):
            saved["state"]["common_step"] = torch.tensor(float(group["step"]))
        load(self, saved)

    with (
        patch.object(DistributedOptimizer, "state_dict", with_a_step),
        patch.object(FP32Optimizer, "load_state_dict", counting_from_the_group),
    ):
        yield
    for state in (state for one in optimizers for state in one.optimizer.state.values()):
        state["step"] = state["step"].clone()


def _forward_and_backward(chunks, tokens):
    def loss_of(logits):
        loss = course.loss_of(tensor_parallel.gather_from_tensor_model_parallel_region(logits), tokens)
        return loss, loss.detach().clone()

    def forward(_, model):
        positions = torch.arange(course.LENGTH).expand_as(tokens)
        output = model(input_ids=tokens, position_ids=positions, attention_mask=None)
        return output[0] if isinstance(output, tuple) else output, loss_of

    return get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=chunks,
        num_microbatches=1,
        seq_length=course.LENGTH,
        micro_batch_size=len(tokens),
        forward_only=False,
    )
