"""The records of torch's Adam and of its fused kin, read and written. Any other optimizer is refused by name."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from reloom.errors import ReloomError, some
from reloom.model.remarks import Remarks
from reloom.model.training import MOMENTS, Group, Training
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import from_array, is_count

# By a key of their state or of their groups.
_OTHER_OPTIMIZERS = {
    "Muon": ("ns_steps", "use_muon", "ns_coefficients"),
    "Muon or SGD": ("momentum_buffer",),
    "Adafactor": ("exp_avg_sq_row", "row_var", "variance", "RMS"),
    "an 8-bit or paged Adam": ("state1", "absmax1", "__bnb_optimizer_quant_state__"),
    "AMSGrad": ("max_exp_avg_sq",),
    "NAdam": ("mu_product",),
    "LAMB": ("max_coeff",),
    "GaLore": ("projector",),
}


def no_state(where: object, lacking: str) -> ReloomError:
    return ReloomError(f"{where} holds no optimizer state: {lacking}. Leave out --optimizer.")


def _refuse_other(keys: Collection[Any], where: object) -> None:
    for name, marks in _OTHER_OPTIMIZERS.items():
        if any(mark in keys for mark in marks):
            raise ReloomError(f"{where} is the state of {name}. --optimizer carries only Adam's and AdamW's.")


def require_adam(keys: Collection[Any], where: object) -> None:
    """`keys` are those of one parameter's state."""
    _refuse_other(keys, where)
    if set(keys) - {"step"} != set(MOMENTS):
        raise ReloomError(
            f"{where} keeps {some(map(str, keys))} for each parameter. --optimizer carries only the state of "
            "Adam and AdamW, which is exp_avg and exp_avg_sq."
        )


def require_moments(name: str, state: Mapping[str, Any], where: object) -> None:
    require_adam(state, where)
    if not all(isinstance(state[kind], Tensor) and state[kind].dtype in FLOATS for kind in MOMENTS):
        raise ReloomError(f"{where}: the moments of {name} are quantised or not plain tensors.")


def number(value: Any, what: str, where: object) -> float:
    if isinstance(value, Tensor) and value.size == 1:
        value = float(value.read().reshape(()))
    if type(value) not in (int, float) or not 0 <= value < 1e18:
        raise ReloomError(f"{where} does not record the optimizer's {what} as a number.")
    return float(value)


def group_from(record: Any, members: Iterable[str], where: object) -> Group:
    record = record if isinstance(record, dict) else {}
    _refuse_other(record, where)
    betas = record.get("betas")
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        raise ReloomError(f"{where} has a parameter group without two betas, so its optimizer is not Adam.")
    lr, eps, decay = (number(record.get(name), name, where) for name in ("lr", "eps", "weight_decay"))
    unusual = {"amsgrad": True, "maximize": True, "bias_correction": False, "correct_bias": False}
    unusual |= {"decoupled_weight_decay": False} if decay else {}
    for name, value in unusual.items():
        if record.get(name) is value:
            raise ReloomError(f"{where} has {name}={value}, and --optimizer carries only plain AdamW.")
    return Group(
        members=tuple(members),
        lr=lr,
        peak_lr=number(record.get("initial_lr", record.get("max_lr", lr)), "initial_lr", where),
        betas=(number(betas[0], "betas", where), number(betas[1], "betas", where)),
        eps=eps,
        weight_decay=decay,
    )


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
    for name, state in states.items():
        require_moments(name, state, where)
    kept = tuple(group_from(record, filter(states.__contains__, names), where) for record, names in groups)
    if sorted(name for group in kept for name in group.members) != sorted(states):
        raise ReloomError(f"{where} is damaged: its groups do not hold each parameter once.", code="damaged")
    counted = [state["step"] for state in states.values() if "step" in state]
    step = one_step(counted or [record.get("step") for record, names in groups if names], where)
    moments = {kind: {name: state[kind] for name, state in states.items()} for kind in MOMENTS}
    return Training(moments=moments, groups=kept, step=step, iteration=step)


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
    """It has every key of torch's AdamW, since its distributed loader asks for each."""
    return {
        "lr": group.lr,
        "initial_lr": group.peak_lr,
        "betas": group.betas,
        "eps": group.eps,
        "weight_decay": group.weight_decay,
        "decoupled_weight_decay": True,
        **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
        **dict.fromkeys(("foreach", "fused")),
    }


def step_tensor(training: Training) -> Tensor:
    """Gives a new one each time: tensors that share a storage would all be counted up by each parameter."""
    return from_array(np.array(training.step, np.float32))


def scheduler_record(training: Training) -> dict[str, Any]:
    """torch's LambdaLR saves its position so. The schedule's shape is the training script's."""
    return {
        "base_lrs": [group.peak_lr for group in training.groups],
        "last_epoch": training.iteration,
        "_step_count": training.iteration + 1,
        "_is_initial": False,
        "_get_lr_called_within_step": False,
        "_last_lr": [group.lr for group in training.groups],
        "lr_lambdas": [None] * len(training.groups),
    }


def note_resuming(training: Training, target: str, remarks: Remarks, more: str = "") -> None:
    """Tells, in one note, what the training script has to bring. `target` is empty if the schedule is written."""
    group, style = training.groups[0], training.schedule.get("lr_decay_style", "constant")
    text = "The random state, the data loader's position and any loss scale are the training script's to set."
    if training.samples is not None:
        text += f" The run has consumed {training.samples:,} samples."
    if target and not (style == "constant" and math.isclose(group.lr, group.peak_lr)):
        text += (
            f" The schedule is at step {training.iteration:,}, at a learning rate of {group.lr:g} from a peak of "
            f"{group.peak_lr:g}. Give {target} the same peak and shape."
        )
    remarks.note(f"{text} {more}".strip())
