"""The state of OLMo-core's AdamW and SkipStepAdamW, and its trainer's position, read and written."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from reloom.containers.dcp import Dcp
from reloom.containers.torch_file import read_torch_file
from reloom.errors import ReloomError
from reloom.layouts.base import Options
from reloom.layouts.dcp.optimizer import training_in, under_keys
from reloom.layouts.olmo_core import folders, schedules
from reloom.layouts.olmo_core.experiment import sequence_length
from reloom.layouts.olmo_core.sections import CLASS, Keys, Section
from reloom.layouts.optimizers import grouping, notes, records
from reloom.model.config import Config
from reloom.model.model import Model
from reloom.model.optimizers import ADAMW
from reloom.model.remarks import Difference, Remarks
from reloom.model.tokens import mapping
from reloom.model.training import TRAINING_SETTING, Group, Training
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import is_count

NEXT_RATE = Difference(
    "next-rate",
    "OLMo-core saves the learning rate of the last step, and reloom cannot work out that of the next.",
    "Accept it if one more step at the last rate does no harm, or if your script sets the rate before each step.",
)

_OPTIMIZERS = ("", "AdamWConfig", "SkipStepAdamWConfig", "AdamConfig")


def training_of(dcp: Dcp, folder: Location, experiment: Config, remarks: Remarks) -> Training:
    module = mapping(experiment.get("train_module"))
    _judge_optimizer(Section(module.get("optim") or {}, "train_module.optim"), remarks)
    training = under_keys(training_in(dcp, folder), dcp.tensors, folder)
    if training.optimizers != [ADAMW]:
        raise ReloomError(
            f"{folder}: of OLMo-core's optimizers, --optimizer carries AdamW and SkipStepAdamW."
        )
    file, max_steps, per_step = folders.top_of(folder) / folders.TRAINER, 0, 0
    if file.is_file():
        trainer = mapping(read_torch_file(file).content)
        step, tokens = trainer.get("global_step"), trainer.get("global_train_tokens_seen")
        if not (is_count(step) and is_count(tokens)):
            raise ReloomError(f"{file} does not record the trainer's step and tokens.", code="damaged")
        length = mapping(trainer.get("data_loader")).get("sequence_length") or sequence_length(experiment)
        samples = tokens // length if is_count(length) and length and not tokens % length else None
        training = replace(training, iteration=step, tokens=tokens, samples=samples)
        max_steps = count if is_count(count := trainer.get("max_steps")) else 0
        batch = mapping(experiment.get("data_loader")).get("global_batch_size")
        per_step = batch if is_count(batch) else tokens // max(1, step)
    else:
        remarks.note(
            f"The save has no {folders.TRAINER}, so the schedule is taken to be at the optimizer's step."
        )
    return _with_next_rates(training, module, max_steps, max(1, per_step), remarks)


def _judge_optimizer(optimizer: Section, remarks: Remarks) -> None:
    if optimizer.class_name not in _OPTIMIZERS:
        raise optimizer.refusal(CLASS)
    if optimizer.class_name != "SkipStepAdamWConfig":
        return
    remarks.note(
        "The run's SkipStepAdamW skips a step whose loss spikes. Its state is AdamW's, which skips none."
    )
    if not optimizer.get("step_increment_bugfix", bool, True):
        remarks.differ(
            TRAINING_SETTING,
            "With step_increment_bugfix=False, the run corrects its moments' bias as at its first step for ever, "
            "and the output's optimizer counts its steps.",
        )


def _with_next_rates(
    training: Training, module: Config, max_steps: int, per_step: int, remarks: Remarks
) -> Training:
    """A scheduler is believed only if it gives the rates that were saved."""
    groups = [group for group in training.groups if group.members]
    if module.get("scheduler") is None:
        if module or all(group.lr == group.peak_lr for group in groups):
            return training
    elif scheduler := schedules.read(
        Section(module["scheduler"], "train_module.scheduler"), max_steps, per_step
    ):
        last = (training.tokens or 0) if scheduler.counts_tokens else training.iteration
        following = last + (per_step if scheduler.counts_tokens else 1)
        # reloom's own output holds the next rate already, and a save before the first step holds the peak.
        if not last or any(
            all(math.isclose(g.lr, scheduler.rate(g.peak_lr, at), rel_tol=1e-6) for g in groups)
            for at in (last, following)
        ):
            moved = (_at_rate(group, scheduler.rate(group.peak_lr, following)) for group in training.groups)
            shape = scheduler.shape(groups[0].peak_lr, training.iteration, per_step)
            return replace(training, groups=tuple(moved)).following(shape)
    remarks.differ(
        NEXT_RATE,
        f"The save has the learning rate of its last step, {groups[0].lr:g}, and no scheduler from which reloom can "
        "work out the next. The output would take its first step at that rate.",
    )
    return training


def _at_rate(group: Group, rate: float) -> Group:
    return group if math.isclose(group.lr, rate, rel_tol=1e-12) else replace(group, lr=rate)


@dataclass(frozen=True, kw_only=True)
class State:
    training: Training  # as it reads back
    tensors: dict[str, Tensor]
    objects: dict[str, Any]
    trainer: dict[str, Any]
    train_module: dict[str, Any]
    frozen: list[str]


def state_for(
    model: Model,
    parameters: Mapping[str, Collection[str]],
    pack: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]],
    options: Options,
    remarks: Remarks,
) -> State:
    source, length = model.training, model.described("olmo-core")["max_positions"]
    assert source
    source.require_optimizers((ADAMW,), "OLMo-core")
    source = source.only(role for roles in parameters.values() for role in roles)
    source = replace(source, groups=tuple(group for group in source.groups if group.members))
    training, tokens = source.packed(parameters, pack), _tokens(source, options, remarks)
    scheduler = schedules.written(source.schedule, source.iteration)
    remarks.withdraw(NEXT_RATE)  # OLMo-core's scheduler sets the rate before each step.
    frozen = grouping.patterns([name for name in parameters if name not in training.members], parameters)
    notes.note_resuming(
        source,
        "" if scheduler else "OLMo-core",
        remarks,
        f"OLMo-core takes the groups and the peak rates from its own config, so give it the "
        f"{'optim and scheduler' if scheduler else 'optim'} of config.json. "
        "The trainer's state gives its data loader the seed 0, and the run's count of tokens as its position.",
        notes.untrained(training, parameters),
    )
    tensors: dict[str, Tensor] = {}
    objects: dict[str, Any] = {}
    for name, group in training.members.items():
        tensors |= {f"optim.state.{name}.{k}": t for k, t in records.state_record(training, name).items()}
        objects |= {f"optim.param_groups.{name}.{k}": v for k, v in records.group_record(group).items()}
    samples = source.samples or 0
    length = tokens // samples if samples and tokens >= samples and not tokens % samples else length
    train_module = Keys("train.train_module.transformer.config.TransformerTrainModuleConfig").written(
        rank_microbatch_size=length,
        max_sequence_length=length,
        optim=_optimizer_config(training, parameters),
        scheduler=scheduler,
    )
    return State(
        training=replace(source, samples=None, tokens=tokens, megatron_schedule={}, loss_scale=None),
        tensors=tensors,
        objects=objects,
        trainer=_trainer_state(source.iteration, tokens, length),
        train_module=train_module,
        frozen=frozen,
    )


def _tokens(training: Training, options: Options, remarks: Remarks) -> int:
    if options.tokens_per_step:
        return training.iteration * options.tokens_per_step
    if training.tokens is None and training.iteration:
        remarks.differ(
            TRAINING_SETTING,
            "The run does not record how many tokens it has seen, by which OLMo-core places its data loader and may "
            "end the run. Give --tokens-per-step N, or the count would begin again at zero.",
        )
    return training.tokens or 0


def _optimizer_config(training: Training, parameters: Collection[str]) -> dict[str, Any]:
    def settings(group: Group) -> dict[str, Any]:
        return {"lr": group.peak_lr, "weight_decay": group.weight_decay, **group.own}

    usual = max(training.groups, key=lambda group: len(group.members))
    overrides = [
        Keys("optim.config.OptimGroupOverride").written(
            params=grouping.patterns(group.members, parameters),
            opts={key: value for key, value in settings(group).items() if value != settings(usual)[key]},
        )
        for group in training.groups
        if group is not usual
    ]
    return Keys("optim.adamw.AdamWConfig").written(**settings(usual), group_overrides=overrides or None)


def _trainer_state(step: int, tokens: int, length: int) -> dict[str, Any]:
    """No run has a world of no ranks, nor a fingerprint of this version, so the trainer checks and restores neither."""
    loader = {
        "dataset_type": "fsl",
        "dataset_fingerprint_version": "unknown",
        "dataset_fingerprint": "",
        "batches_processed": step,
        "tokens_processed": tokens,
        "sequence_length": length,
        "max_target_sequence_length": None,
        "seed": 0,
        "epoch": 1,
    }
    return {
        "global_step": step,
        "global_train_tokens_seen": tokens,
        "epoch": 1,
        "world_size": 0,
        "data_loader": loader,
    }
