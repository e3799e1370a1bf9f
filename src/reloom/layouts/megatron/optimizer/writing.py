"""The fully reshardable form: each weight's master and moments under its own key, which loads at any sharding."""

from dataclasses import dataclass, replace
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.base import Options
from reloom.layouts.megatron.optimizer.records import MASTER, SCHEDULE_ARGS, decays
from reloom.layouts.megatron.settings.flags import flags_for
from reloom.layouts.megatron.writing import Target
from reloom.layouts.optimizers import adam
from reloom.layouts.options import count
from reloom.model.blocks.experts import Experts
from reloom.model.model import Model
from reloom.model.remarks import Difference, Remarks
from reloom.model.training import Training
from reloom.tensor.computed import cast
from reloom.tensor.lazy import Tensor

GLOBAL_BATCH_SIZE = count(
    "global_batch_size", "With --optimizer: the samples in a step, if the source does not record its samples."
)

SCHEDULE_RESTARTS = Difference(
    "schedule-restarts",
    "Megatron counts its schedule and its data in samples, and the source does not record how many it has consumed.",
    "Give `--global-batch-size`, the number of samples in one step of the run.",
)

_FORM = "fully_reshardable"


@dataclass(frozen=True)
class State:
    model: Model  # as it reads back
    tensors: dict[
        str, dict[str, Tensor]
    ]  # by the start of their keys, then by role; padded as the weights are
    header: dict[str, Any]
    flags: list[str]
    iteration: int


def working_copy(model: Model) -> Model:
    training = model.training
    if training is None or training.working_dtype is None:
        return model
    return model.holding({r: cast(model.weights[r], training.working_dtype, r) for r in training.members})


def state_for(model: Model, working: Model, target: Target, options: Options, remarks: Remarks) -> State:
    """`target` was prepared from `working`, the `working_copy` of `model`."""
    training = model.training
    assert training
    if options.for_ not in (None, "megatron-lm", "bridge"):
        raise ReloomError(
            f"--optimizer writes for megatron-lm and bridge only, not --for {options.for_}.", code="usage"
        )
    if changed := [r for r, t in target.model.weights.items() if t is not working.weights.get(r)]:
        raise ReloomError(f"The moments cannot follow what writing for Megatron does to {changed[0]}.")
    trained = [role for role, slot in target.structure.slots.items() if slot.trained]
    training.require(trained, "Megatron")
    training = training.only(trained).regrouped(lambda role: decays(model, role), "Megatron", remarks)
    if training.samples is None and options.global_batch_size:
        training = replace(training, samples=training.iteration * options.global_batch_size)
    scheduler = "" if training.schedule else "Megatron"
    training, schedule_flags = _scheduled(training, remarks)
    masters = {role: model.weights[role] for role in trained}
    tensors = {
        f"optimizer.state.{kind}.": {r: t.pad_rows(target.tensors[r].shape[0]) for r, t in of.items()}
        for kind, of in {MASTER: masters, **training.moments}.items()
    }
    group, schedule = training.groups[0], training.schedule
    args = {
        "lr": group.peak_lr,
        "min_lr": schedule["min_lr"],
        "adam_beta1": group.betas[0],
        "adam_beta2": group.betas[1],
        "adam_eps": group.eps,
        "weight_decay": group.weight_decay,
        "use_distributed_optimizer": True,
        **{key: schedule[key] for key in SCHEDULE_ARGS if key in schedule},
    }
    header: dict[str, Any] = target.header()
    header |= {
        "iteration": training.iteration,
        "optimizer": _optimizers(training, target),
        "opt_param_scheduler": {key: value for key, value in schedule.items() if key not in SCHEDULE_ARGS},
        "content_metadata": {
            **header.get("content_metadata", {}),
            "distrib_optim_sharding_type": _FORM,
            "singleton_local_shards": False,
            "chained_optim_avoid_prefix": True,
        },
    }
    header["args"].state |= args | {"consumed_train_samples": training.samples or 0, "no_save_rng": True}
    header["args"].state.pop("no_save_optim", None)
    flags = [flag for flag in target.flags if flag != "--finetune"]
    flags += [*flags_for(args), *schedule_flags, "--no-load-rng"]
    more = ""
    if target.consumer.has_run_config:
        settings = ", ".join(f"{name}={value}" for name, value in args.items())
        remarks.facts["load with"] = "checkpoint.load=DST"
        more = f"Megatron-Bridge takes its optimizer from your config. The run had {settings}."
        flags = flags if target.flags else []
    adam.note_resuming(training, scheduler, remarks, more)
    return State(
        replace(target.model.holding(masters), training=training), tensors, header, flags, training.iteration
    )


def _scheduled(training: Training, remarks: Remarks) -> tuple[Training, list[str]]:
    """Megatron works the learning rate out from its schedule and the samples consumed, so it must have both."""
    if training.schedule:
        return training, ["--use-checkpoint-opt-param-scheduler"]
    group, flags = training.groups[0], ["--override-opt-param-scheduler"]
    if training.samples is None:
        remarks.differ(
            SCHEDULE_RESTARTS,
            "Megatron counts its schedule and its data in samples, so both would start again, with the learning rate "
            f"held at {group.lr:g}. --global-batch-size N settles it.",
        )
        training = replace(training, groups=tuple(replace(g, peak_lr=g.lr) for g in training.groups))
    group = training.groups[0]
    schedule = {
        "max_lr": group.peak_lr,
        "min_lr": 0.0,
        "lr_warmup_steps": 0,
        "lr_decay_steps": 1,
        "lr_decay_style": "constant",
        "num_steps": training.samples or 0,
        "start_wd": group.weight_decay,
        "end_wd": group.weight_decay,
        "wd_incr_steps": 1,
        "wd_incr_style": "constant",
    }
    return replace(training, schedule=schedule), flags + ["--lr-decay-style", "constant"] * (
        group.lr == group.peak_lr
    )


def _optimizers(training: Training, target: Target) -> dict[Any, Any]:
    """Experts that are spread in a way of their own have an optimizer of their own."""

    def one(is_expert: bool) -> dict[str, Any]:
        groups = [
            {key: value for key, value in adam.group_record(group).items() if key != "initial_lr"}
            | {"max_lr": group.peak_lr, "min_lr": training.schedule["min_lr"], "step": training.step}
            | {"wd_mult": multiple, "lr_mult": 1.0, "is_expert_parallel": is_expert, "is_decoupled_lr": False}
            | {"default_config": True, "bias_correction": True}
            for group, multiple in zip(training.groups, (1.0, 0.0), strict=True)
        ]
        return {"optimizer": {"param_groups": groups}, "param_state_sharding_type": _FORM}

    sharding = target.sharding
    apart = target.structure.has(Experts) and (sharding.ep > 1 or sharding.etp != sharding.tp)
    return {0: one(False), 1: one(True)} if apart else one(False)
