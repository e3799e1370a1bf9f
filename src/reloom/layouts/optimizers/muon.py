"""How the frameworks' Muons differ, and how a run is given to another so that its next step is the same.

All of them keep the same damped average of the gradient. They differ in the polynomial that orthogonalises it, in the
scale of the update, in Nesterov's term, and in what they take as one matrix.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from reloom.errors import ReloomError, some
from reloom.families.request import GUESSED_SETTING, Request
from reloom.model.model import Model
from reloom.model.optimizers import MUON
from reloom.model.remarks import Difference, Remarks
from reloom.model.training import Group, Training
from reloom.tensor.boxes import Shape

MUON_UPDATE = Difference(
    "muon-update",
    "The target's Muon cannot be set to compute the run's update, as when it takes other weights as one matrix.",
    "Accept it to go on from the same averages with the target's update, or convert to a layout whose Muon agrees.",
)

Coefficients: TypeAlias = tuple[tuple[float, ...], ...]
Parameters: TypeAlias = Iterable[tuple[Shape, Sequence[str]]]  # the shape and the roles of each

JORDANS = (3.4445, -4.775, 2.0315)
SHAPE, SPECTRAL, RATIO = "sqrt(max(1, rows / columns))", "sqrt(max(rows, columns))", "sqrt(rows / columns)"
QKV = ("attention.query", "attention.gate", "attention.key", "attention.value")

# By `adjust_lr_fn`. Only torchtitan has the last.
_ADJUSTMENTS = {
    "original": (SHAPE, 1.0),
    "match_rms_adamw": (SPECTRAL, 0.2),
    "spectral_unclamped": (RATIO, 1.0),
}
_MOST_STEPS = 100
_PLACE = re.compile(r".*?layers\.[0-9]+\.|(?<=experts\.)[0-9]+\.|\.weight$")


@dataclass(frozen=True, kw_only=True)
class Muon:
    """What one framework's Muon can be set to. The first of each choice is its default."""

    name: str
    factors: Mapping[str, float]  # It has these scales, each with this factor, or with any if that is zero.
    polynomials: Sequence[Coefficients] = ()  # With none, it repeats any one triple.
    needs_nesterov: bool = False


TORCH = Muon(name="torch's Muon", factors={SHAPE: 1.0, SPECTRAL: 0.2})
TORCHTITAN = Muon(name="torchtitan's Muon", factors=dict(_ADJUSTMENTS.values()))
DEEPSPEED = Muon(
    name="DeepSpeed's Muon", factors={SHAPE: 1.0}, polynomials=[(JORDANS,) * 5], needs_nesterov=True
)


def is_muons(record: Mapping[str, Any]) -> bool:
    return "ns_coefficients" in record or record.get("use_muon") is True


def settings_in(record: Mapping[str, Any], where: object) -> dict[str, Any]:
    """It takes a group of torch or torchtitan, or one of DeepSpeed's, which leaves only the momentum open."""
    triple, steps = record.get("ns_coefficients", JORDANS), record.get("ns_steps", 5)
    adjustment = _ADJUSTMENTS.get(str(record.get("adjust_lr_fn") or "original"))
    is_triple = (
        isinstance(triple, list | tuple) and [type(each) in (int, float) for each in triple] == [True] * 3
    )
    if not is_triple or not adjustment or type(steps) is not int or not 0 < steps < _MOST_STEPS:
        raise ReloomError(
            f"{where} has a Muon whose ns_coefficients, ns_steps or adjust_lr_fn reloom does not know."
        )
    return {
        "momentum": record.get("momentum"),
        "nesterov": record.get("nesterov", True),
        "coefficients": (tuple(triple),) * steps,
        "scale": adjustment[0],
        "factor": adjustment[1],
    }


def torch_settings(group: Group) -> dict[str, Any]:
    """The group must have been `fitted`."""
    own = group.own
    return {
        "momentum": own["momentum"],
        "nesterov": own["nesterov"],
        "ns_coefficients": own["coefficients"][0],
        "ns_steps": len(own["coefficients"]),
        "eps": 1e-7,
        "adjust_lr_fn": next(name for name, (scale, _) in _ADJUSTMENTS.items() if scale == own["scale"]),
    }


def members(training: Training) -> set[str]:
    return {name for group in training.groups if group.optimizer is MUON for name in group.members}


def matrices(
    parameters: Parameters, model: Model, training: Training, apart: Collection[str] = ()
) -> frozenset[str]:
    """Names each way in which the `parameters` are not one matrix for each role. The roles in `apart` are split off.

    A parameter with more axes is a stack of matrices. The order of a matrix's rows changes nothing.
    """
    found, taken = set(), members(training)
    for shape, roles in parameters:
        if not roles or roles[0] not in taken or len(shape) < 2:
            continue
        parts = {_PLACE.sub("", role): model.weights[role].shape for role in roles}
        if len(first := next(iter(parts.values()))) != 2 or parts.keys() & set(apart):
            continue
        whole = (sum(each[0] for each in parts.values()), first[1])
        if len(parts) > 1 and shape[-2:] in (whole, whole[::-1]):
            found.add(f"{' and '.join(sorted(parts))} as one matrix")
        if shape[-2:] == whole[::-1] != whole and training.members[roles[0]].own["scale"] != SPECTRAL:
            found.add(f"{' and '.join(sorted(parts))} transposed")
    return frozenset(found)


def heads(training: Training, framework: str) -> frozenset[str]:
    """Names what a Muon takes apart that is set to go head by head, where the projections are not fused."""
    parts = {_PLACE.sub("", role) for role in members(training)}
    latent = sorted(parts & {"attention.query_up", "attention.query_direct", "attention.kv_up"})
    return frozenset(
        {f"each head of {part}" for part in parts.intersection(QKV)}
        | {f"{part} in the pieces that {framework} makes" for part in latent}
    )


def is_by_head(training: Training, recorded: object, request: Request, remarks: Remarks) -> bool:
    stated = request.of_optimizer.get("by_head", recorded)
    if type(stated) is not bool and heads(training, ""):
        remarks.differ(
            GUESSED_SETTING,
            "The save does not record whether Muon took the attention's projections head by head. "
            "Assuming not; --set optimizer.by_head=true or false settles it.",
        )
    return stated is True


def with_factor(group: Group, factor: float) -> Group:
    """Moves the rest of the factor into the rate, and keeps the product of the rate and the decay."""
    if (ratio := group.own["factor"] / factor) == 1:
        return group
    rates = {
        "lr": group.lr * ratio,
        "peak_lr": group.peak_lr * ratio,
        "weight_decay": group.weight_decay / ratio,
    }
    return replace(group, **rates, own={**group.own, "factor": factor})


def fitted(training: Training, target: Muon, ways: Sequence[frozenset[str]], remarks: Remarks) -> Training:
    """Gives it the target's nearest settings, and the nearest of its `ways` to make matrices."""
    if MUON not in training.optimizers:
        return training
    way = min(ways, key=lambda way: len(way ^ training.matrices))
    for lacking, words in ((way - training.matrices, "takes"), (training.matrices - way, "cannot take")):
        if lacking:
            remarks.differ(MUON_UPDATE, f"Unlike the run's, {target.name} {words} {some(sorted(lacking))}.")
    groups = (
        _fitted(group, target, remarks) if group.optimizer is MUON else group for group in training.groups
    )
    return replace(training, groups=tuple(groups), matrices=way)


def _fitted(group: Group, target: Muon, remarks: Remarks) -> Group:
    own, unlike = dict(group.own), []
    steps = len(own["coefficients"])
    if own["coefficients"] not in (target.polynomials or [own["coefficients"][:1] * steps]):
        own["coefficients"] = min(
            target.polynomials or [(JORDANS,) * steps], key=lambda p: abs(len(p) - steps)
        )
        unlike.append(
            f"lacks the run's polynomial of {steps} steps, which begins {group.own['coefficients'][0]}"
        )
    if target.needs_nesterov and not own["nesterov"]:
        own["nesterov"] = True
        unlike.append("always has Nesterov's term, which the run had not")
    if own["scale"] not in target.factors:
        own["scale"], own["factor"] = next(iter(target.factors.items()))
        unlike.append(
            f"scales its update by {own['scale']}, and the run's by {group.own['factor']:g} {group.own['scale']}, "
            "so the learning rate must be chosen anew"
        )
    remarks.differ(MUON_UPDATE, *(f"{target.name} {text}." for text in unlike))
    return with_factor(replace(group, own=own), target.factors[own["scale"]] or own["factor"])
