"""Takes a stretch of the course on one of Bridge's ranks, with its own optimizer, loader and saver."""

import torch
from megatron.bridge.training import checkpointing, config
from megatron.bridge.training.optim import setup_optimizer
from megatron.bridge.training.state import GlobalState
from megatron.core.distributed import DistributedDataParallel
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
from megatron.core.utils import get_model_config, unwrap_model

from tests.frameworks.bridge.harness.live import _built
from tests.frameworks.resuming import course
from tests.frameworks.resuming.under_megatron import loading_torchs_adam, take_steps


def take(checkpoint, sizes, start, stop, save, reshardable, frozen=()):
    """The losses, and the step and the samples that Bridge found in the checkpoint."""
    [model] = unwrap_model(_built(checkpoint, sizes | {"hidden_dropout": 0.0}))
    for module in frozen:
        getattr(model, module).requires_grad_(False)
    ddp = config.DistributedDataParallelConfig(use_distributed_optimizer=True)
    ddp.finalize()
    chunks = [DistributedDataParallel(get_model_config(model), ddp, model.train())]
    state = GlobalState()
    state.cfg = run = config.ConfigContainer(
        model=getattr(model, "model_config", None) or get_model_config(model),
        optimizer=_adam(),
        scheduler=_schedule(),
        checkpoint=config.CheckpointConfig(
            load=str(checkpoint),
            save=str(save),
            async_save=False,
            save_rng=False,
            dist_ckpt_optim_fully_reshardable=reshardable,
        ),
        ddp=ddp,
        logger=config.LoggerConfig(),
        **dict.fromkeys(("train", "dataset", "tokenizer", "dist")),
    )
    init_num_microbatches_calculator(
        rank=0, global_batch_size=course.BATCH, micro_batch_size=1, data_parallel_size=1
    )
    optimizer, scheduler = setup_optimizer(run.optimizer, run.scheduler, chunks, use_gloo_process_groups=True)
    with loading_torchs_adam():
        checkpointing.load_checkpoint(state, chunks, optimizer, scheduler)
    found = state.train_state.step, state.train_state.consumed_train_samples
    losses = take_steps(chunks, optimizer, scheduler, start, stop, save=None)
    state.train_state.step, state.train_state.consumed_train_samples = stop, stop * course.BATCH
    with torch.no_grad():
        checkpointing.save_checkpoint(state, chunks, optimizer, scheduler, 0)
    return losses, found


def _adam():
    adam = course.ADAM
    optimizer = config.OptimizerConfig(
        lr=adam["lr"],
        min_lr=0.0,
        adam_beta1=adam["betas"][0],
        adam_beta2=adam["betas"][1],
        adam_eps=adam["eps"],
        weight_decay=adam["weight_decay"],
        clip_grad=0.0,
        use_distributed_optimizer=True,
    )
    optimizer.finalize()
    return optimizer


def _schedule():
    decay = course.ADAM["weight_decay"]
    schedule = config.SchedulerConfig(
        lr_decay_style="linear",
        start_weight_decay=decay,
        end_weight_decay=decay,
        override_opt_param_scheduler=True,
    )
    schedule.lr_warmup_steps = 0
    schedule.lr_decay_steps = schedule.wd_incr_steps = course.STEPS * course.BATCH
    return schedule
