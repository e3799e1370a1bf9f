"""The state dicts of torch's optimizers and of their fused kin, read and written. Any other is refused by name."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from reloom.errors import ReloomError, some
from reloom.layouts.optimizers import muon
from reloom.model.optimizers import ADAMW, ELEMENTWISE, MUON, Optimizer
from reloom.model.training import Group, Training
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import from_array, is_count

# Transformer Engine's Adam, and Megatron's offloading one, keep the master weights among the moments.
OWN_MASTER = "master_param"

# By a key of their state or of their groups.
_OTHER_OPTIMIZERS = {
    "Moonlight's Muon": ("adamw_betas", "moment1"),
    "an adaptive Muon": ("moment2_buffer",),
    "Adafactor": ("exp_avg_sq_row", "row_var", "variance", "RMS"),
    "an 8-bit or paged optimizer": ("state1", "absmax1", "__bnb_optimizer_quant_state__"),
    "AMSGrad": ("max_exp_avg_sq",),
    "NAdam": ("mu_product",),
    "LAMB": ("max_coeff", "grad_averaging"),
    "GaLore": ("projector",),
}
_UNUSUAL = {
    "amsgrad": True,
    "maximize": True,
    "caution": True,
    "bias_correction": False,
    "correct_bias": False,
}
_OF_L2_DECAY = ("decoupled_weight_decay", "adam_w_mode", "adamw_mode")
_CARRIED = "--optimizer carries the state of " + ", ".join(each.name for each in ELEMENTWISE) + " and Muon."
_OF_TORCH = {"maximize": False, "differentiable": False, "foreach": None, "fused": None}


def no_state(where: object, lacking: str) -> ReloomError:
    return ReloomError(f"{where} holds no optimizer state: {lacking}. Leave out --optimizer.")


def _refuse_other(keys: Collection[Any], where: object) -> None:
    for name, marks in _OTHER_OPTIMIZERS.items():
        if any(mark in keys for mark in marks):
            raise ReloomError(f"{where} is the state of {name}. {_CARRIED}")


def kinds_in(keys: Collection[Any], where: object) -> tuple[str, ...]:
    """Gives the moments among the keys of one parameter's state."""
    _refuse_other(keys, where)
    for optimizer in (*ELEMENTWISE, MUON):
        if set(keys) - {"step", OWN_MASTER} == set(optimizer.moments):
            return optimizer.moments
    raise ReloomError(f"{where} keeps {some(map(str, keys))} for each parameter. {_CARRIED}")


def moments_in(name: str, state: Mapping[str, Any], where: object) -> dict[str, Tensor]:
    moments = {kind: state[kind] for kind in kinds_in(state, where)}
    if not all(isinstance(moment, Tensor) and moment.dtype in FLOATS for moment in moments.values()):
        raise ReloomError(
            f"{where}: the moments of {name} are 8-bit without their scales, or not plain tensors."
        )
    return moments


def number(value: Any, what: str, where: object) -> float:
    if isinstance(value, Tensor) and value.size == 1:
        value = float(value.read().reshape(()))
    if type(value) not in (int, float) or not 0 <= value < 1e18:
        raise ReloomError(f"{where} does not record the optimizer's {what} as a number.")
    return float(value)


def optimizer_of(record: Mapping[str, Any], where: object) -> Optimizer:
    _refuse_other(record, where)
    if muon.is_muons(record):
        return MUON
    for optimizer in ELEMENTWISE:  # Those with more settings come first.
        if all(name in record for name in optimizer.settings):
            return optimizer
    raise ReloomError(
        f"{where} has a parameter group with the settings {some(map(str, record), 8)}. {_CARRIED}"
    )


def group_from(
    record: Any, members: Iterable[str], where: object, own: Mapping[str, Any] | None = None
) -> Group:
    """`own` has the settings of a Muon whose groups do not record them."""
    record = record if isinstance(record, dict) else {}
    optimizer = MUON if own else optimizer_of(record, where)
    lr, decay = (number(record.get(name), name, where) for name in ("lr", "weight_decay"))
    for name, value in (_UNUSUAL | dict.fromkeys(_OF_L2_DECAY if decay else (), False)).items():
        if record.get(name) is value:
            raise ReloomError(f"{where} has {name}={value}, and --optimizer carries only plain {optimizer}.")
    if not own:
        stated = muon.settings_in(record, where) if optimizer is MUON else record
        own = {name: _setting(stated.get(name), name, where) for name in optimizer.settings}
    return Group(
        members=tuple(members),
        optimizer=optimizer,
        lr=lr,
        peak_lr=number(record.get("initial_lr", record.get("max_lr", lr)), "initial_lr", where),
        weight_decay=decay,
        own=own,
        kernel={name: record[name] for name in ("fused", "foreach") if type(record.get(name)) is bool},
    )


def _setting(value: Any, name: str, where: object) -> Any:
    if name == "betas":
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise ReloomError(f"{where} has a parameter group without two betas. {_CARRIED}")
        return tuple(number(each, name, where) for each in value)
    if name == "nesterov":
        return bool(value)
    return value if name in ("coefficients", "scale") else number(value, name, where)


def one_step(steps: Iterable[Any], where: object) -> int:
    """torch counts steps in each parameter's state, and fused optimizers in each group."""
    found = {number(step, "step", where) for step in steps if step is not None}
    if len(found) != 1:
        listed = some(f"{step:.0f}" for step in sorted(found)) or "not recorded"
        raise ReloomError(f"{where}: --optimizer needs one step for all parameters, but it is {listed}.")
    return int(found.pop())


def training_from(
    states: Mapping[str, Any], groups: Sequence[tuple[Any, Sequence[str]]], where: object
) -> Training:
    """It takes each parameter's state by name, and each group's record with its members."""
    states = {name: state for name, state in states.items() if isinstance(state, dict) and state}
    if not states:
        raise no_state(where, "the optimizer has not taken a step")
    moments: dict[str, dict[str, Tensor]] = {}
    for name, state in states.items():
        master = {OWN_MASTER: state[OWN_MASTER]} if isinstance(state.get(OWN_MASTER), Tensor) else {}
        for kind, tensor in (moments_in(name, state, where) | master).items():
            moments.setdefault(kind, {})[name] = tensor
    kept = tuple(group_from(record, filter(states.__contains__, names), where) for record, names in groups)
    if sorted(name for group in kept for name in group.members) != sorted(states):
        raise ReloomError(f"{where} is damaged: its groups do not hold each parameter once.", code="damaged")
    steps = []
    for group, (record, _) in zip(kept, groups, strict=True):
        for name in group.members:
            if kinds_in(states[name], where) != group.optimizer.moments:
                raise ReloomError(
                    f"{where} keeps {some(states[name])} for {name}, but its group has the settings of "
                    f"{group.optimizer}. {_CARRIED}"
                )
            steps += [states[name].get("step", record.get("step"))] if group.optimizer.counts_steps else []
    step = one_step(steps, where) if steps else None
    return Training(moments=moments, groups=kept, step=step, iteration=step or 0)


def parts_of(saved: Any, where: object) -> tuple[dict[Any, Any], list[dict[Any, Any]]]:
    """Gives the states and the groups in what `optimizer.state_dict()` returned."""
    match saved:
        case {"state": dict(states), "param_groups": list(groups)} if all(map(_lists_members, groups)):
            return states, groups
    raise ReloomError(f"{where} is not the state dict of a torch optimizer.")


def _lists_members(group: Any) -> bool:
    members = group.get("params") if isinstance(group, dict) else None
    return isinstance(members, list) and all(type(member) in (int, str) for member in members)


def position_in(scheduler: Any, default: int) -> int:
    """Tells how many times a scheduler of torch or of DeepSpeed has been stepped."""
    match scheduler:
        case {"last_epoch": count} if is_count(count):
            return count
        case {"last_batch_iteration": count} if is_count(count):
            return count + 1
    return default


def group_record(group: Group) -> dict[str, Any]:
    """It has every key of torch's own class, since torch's distributed loader asks for each."""
    rates = {"lr": group.lr, "initial_lr": group.peak_lr, "weight_decay": group.weight_decay}
    if group.optimizer is MUON:
        return rates | muon.torch_settings(group)
    adams = {"decoupled_weight_decay": True, "amsgrad": False, "capturable": False}
    return {**rates, **group.own, **(adams if group.optimizer is ADAMW else {}), **_OF_TORCH, **group.kernel}


def fused_by_default(training: Training) -> Training:
    """Loading replaces the live optimizer's choice of kernel, and a GradScaler then calls the wrong one."""
    groups = (
        replace(g, kernel=g.kernel or {"fused": True}) if g.optimizer is ADAMW else g for g in training.groups
    )
    return replace(training, groups=tuple(groups))


def state_record(training: Training, name: str) -> dict[str, Tensor]:
    """Each has a step of its own: tensors that share a storage would all be counted up by each parameter."""
    if not training.members[name].optimizer.counts_steps:
        return training.state_of(name)
    return {"step": from_array(np.array(training.step, np.float32)), **training.state_of(name)}


def scheduler_record(groups: Sequence[Group], iteration: int) -> dict[str, Any]:
    """torch's LambdaLR saves its position so. The schedule's shape is the training script's."""
    return {
        "base_lrs": [group.peak_lr for group in groups],
        "last_epoch": iteration,
        "_step_count": iteration + 1,
        "_is_initial": False,
        "_get_lr_called_within_step": False,
        "_last_lr": [group.lr for group in groups],
        "lr_lambdas": [None] * len(groups),
    }
