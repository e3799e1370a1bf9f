"""Megatron's schedule, which counts samples, and from which it works the learning rate out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reloom.model.config import Config
from reloom.model.remarks import Difference, Remarks
from reloom.model.schedule import CONSTANT, DECAYS, INVERSE_ROOT, Schedule
from reloom.model.training import Training

SCHEDULE_RESTARTS = Difference(
    "schedule-restarts",
    "Megatron counts its schedule and its data in samples, and the source does not record how many it has consumed.",
    "Give `--global-batch-size`, the number of samples in one step of the run.",
)

# These are of the schedule too, but are found only in `args`.
ARGS = (
    "lr_warmup_init",
    "lr_wsd_decay_style",
    "lr_wsd_decay_iters",
    "lr_wsd_decay_samples",
    "decoupled_min_lr",
)

_OF_RATE = ("max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style", "num_steps")
_OF_DECAY = ("start_wd", "end_wd", "wd_incr_steps", "wd_incr_style")
_RESCALING = ("step_lr_rescale_schedule", "step_lr_rescale_warmup_samples")
_NEVER = 1 << 50


def with_schedule(training: Training, scheduler: Any, args: Config) -> Training:
    found = (
        {key: scheduler.get(key) for key in (*_OF_RATE, *_OF_DECAY)} if isinstance(scheduler, dict) else {}
    )
    if not found or not all(type(value) in (int, float, str) for value in found.values()):
        return training
    found |= {key: scheduler[key] for key in _RESCALING if key in scheduler}
    found |= {key: args[key] for key in ARGS if type(args.get(key)) in (int, float, str)}
    found = {key: value for key, value in found.items() if value or key not in ARGS[:-1]}
    return replace(training, megatron_schedule=found).following(_in_steps(found, training, args))


def _in_steps(own: Mapping[str, Any], training: Training, args: Config) -> Schedule | None:
    """There is none where the batch has grown, or where the groups' rates end at different shares of their peaks."""
    numbers = [own[key] for key in _OF_RATE if key != "lr_decay_style"]
    if str in map(type, numbers) or not (training.iteration and own["num_steps"] and own["max_lr"]):
        return None
    batch, style, floor = (
        own["num_steps"] / training.iteration,
        own["lr_decay_style"],
        own["min_lr"] / own["max_lr"],
    )
    warmup, end = own["lr_warmup_steps"] / batch, own["lr_decay_steps"] / batch
    start = warmup
    if style == "WSD":
        style, length = own.get("lr_wsd_decay_style"), own.get("lr_wsd_decay_iters")
        start = end - (length if type(length) is int else own.get("lr_wsd_decay_samples", 0) / batch)
    is_regular = (
        args.get("global_batch_size") in (None, batch)
        and not (own.get(_RESCALING[0]) or (own.get("lr_warmup_init") and training.iteration < warmup))
        and (
            len({group.peak_lr for group in training.groups}) == 1
            or not (floor or own.get("decoupled_min_lr"))
        )
    )
    if (
        not is_regular
        or style not in (*DECAYS, CONSTANT, INVERSE_ROOT)
        or any(n % 1 for n in (warmup, start, end))
    ):
        return None
    if style == CONSTANT:
        return Schedule(style=CONSTANT, warmup=int(warmup))
    return Schedule(style=style, warmup=int(warmup), decay_from=int(start), decay_to=int(end), floor=floor)


def scheduled(training: Training, peak: float, decay: float, remarks: Remarks) -> tuple[Training, list[str]]:
    """Gives it Megatron's record, and the flags that say whether that is to be believed."""
    believed = ["--use-checkpoint-opt-param-scheduler"]
    if training.megatron_schedule:
        return training, believed
    group, flags = training.groups[0], ["--override-opt-param-scheduler"]
    if training.samples is None:
        remarks.differ(
            SCHEDULE_RESTARTS,
            "Megatron counts its schedule and its data in samples, so both would start again, with the learning rate "
            f"held at {group.lr:g}. --global-batch-size N settles it.",
        )
        peak *= group.lr / group.peak_lr if group.peak_lr else 1
        training = replace(
            training, groups=tuple(replace(g, peak_lr=g.lr) for g in training.groups), schedule=None
        )
    batch, rest = divmod(training.samples or 0, training.iteration or 1)
    shape = training.schedule if batch and not rest else None
    record = _in_samples(shape or Schedule(style=CONSTANT), batch, peak) | {
        "num_steps": training.samples or 0
    }
    record |= {"start_wd": decay, "end_wd": decay, "wd_incr_steps": 1, "wd_incr_style": "constant"}
    flags += ["--lr-decay-style", "constant"] if all(g.lr == g.peak_lr for g in training.groups) else []
    return replace(training, megatron_schedule=record, schedule=shape), believed if shape else flags


def _in_samples(shape: Schedule, batch: int, peak: float) -> dict[str, Any]:
    record: dict[str, Any] = {
        "max_lr": peak,
        "min_lr": peak * shape.floor,
        "lr_warmup_steps": shape.warmup * batch,
        "lr_decay_steps": shape.decay_to * batch
        or (_NEVER if shape.style == INVERSE_ROOT else shape.warmup * batch + 1),
        "lr_decay_style": shape.style,
    }
    if shape.style == "minus_sqrt" or shape.decay_from > shape.warmup:
        length = shape.decay_to - shape.decay_from
        record |= {"lr_decay_style": "WSD", "lr_wsd_decay_style": shape.style}
        record |= {"lr_wsd_decay_iters": length, "lr_wsd_decay_samples": length * batch}
    return record
