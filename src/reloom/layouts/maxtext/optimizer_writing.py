"""Writes a run's state as optax keeps it, and the flags that make MaxText's next step the run's own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reloom.containers.zarr import array_files
from reloom.errors import ReloomError, some
from reloom.layouts.maxtext import groups, schedule
from reloom.layouts.maxtext.arrays import files_of
from reloom.layouts.maxtext.flags import DEFAULTS
from reloom.layouts.maxtext.folds import POWERS, Folds
from reloom.layouts.maxtext.names import Parameter
from reloom.layouts.optimizers import grouping, muon, notes
from reloom.model.differences import same
from reloom.model.optimizers import ADAMW, MUON, Optimizer
from reloom.model.remarks import Remarks
from reloom.model.schedule import CONSTANT, Schedule
from reloom.model.training import TRAINING_SETTING, Group, Training
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.output import OutputFile
from reloom.tensor.stored import from_array

Trained = Sequence[tuple[Parameter, Optimizer]]

_MUON = muon.Muon(
    name="MaxText's Muon",
    factors={muon.SHAPE: 1.0, muon.SPECTRAL: 0.0},
    polynomials=[(muon.JORDANS,) * 5],
    needs_nesterov=True,
)
_WITH_MUON = ("llama2", "qwen3", "qwen3_moe", "gemma3", "deepseek", "gpt_oss")
_ENDS = ("token_embedder.embedding", "decoder.logits_dense.kernel")
_CLOSE = 1e-9  # A setting that was multiplied by a scale comes back within this.


@dataclass
class State:
    training: Training  # as it reads back
    flags: dict[str, Any]
    record: dict[str, Any]
    files: list[OutputFile] = field(default_factory=list)
    leaves: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)


def state_for(
    source: Training, parameters: Sequence[Parameter], folds: Folds, items: str, remarks: Remarks
) -> State:
    source.require_optimizers((ADAMW, MUON), "MaxText")
    if source.step is None:
        raise ReloomError("MaxText trains the embedding and the norms with Adam, and the run has no Adam.")
    block, trained = folds.flags["decoder_block"], _trained(source, parameters)
    if MUON in source.optimizers and block not in _WITH_MUON:
        raise ReloomError(f"MaxText has no Muon for decoder_block={block}, only for {', '.join(_WITH_MUON)}.")
    ways = [groups.matrices(source, by_head) for by_head in (False, True)]
    fitted = muon.fitted(source, _MUON, ways, remarks)
    stored = _as_stored(fitted, folds)
    adam = _most_common(stored, ADAMW)
    flags = {"learning_rate": adam.peak_lr, **_rate_flags(source, adam, remarks), **_adam_flags(stored, adam)}
    if MUON in source.optimizers:
        if not remarks.withdraw(groups.OPTAX_MUON):
            remarks.differ(groups.OPTAX_MUON, groups.OPTAX_MUON_TEXT)
        flags |= _muon_flags(_most_common(stored, MUON), adam, trained, fitted.matrices != ways[0])
    elif flags["adam_weight_decay"]:
        flags |= _mask(
            "adamw_mask", [p for p, _ in trained if not source.members[p.roles[0]].weight_decay], parameters
        )
    if has_frozen := len(trained) < sum(parameter.is_trained for parameter in parameters):
        flags |= _mask("trainable_parameters_mask", [parameter for parameter, _ in trained], parameters)
    own = groups.groups_of(trained, DEFAULTS | flags, adam.lr, folds)
    _judge_groups(fitted, own, folds, remarks)
    moments = {
        kind: {role: folds.stored(role, tensor, POWERS[kind]) for role, tensor in of.items()}
        for kind, of in source.moments.items()
    }
    read_back = {
        kind: {role: folds.unfolded(role, tensor, FLOAT32, POWERS[kind]) for role, tensor in of.items()}
        for kind, of in moments.items()
    }
    training = replace(fitted, groups=own, moments=read_back, megatron_schedule={}, loss_scale=None)
    has_schedule = "warmup_steps_fraction" in flags
    state = State(training, flags, {"lr": adam.lr, "has_schedule": has_schedule, "samples": source.samples})
    _lay_out(state, replace(source, moments=moments), trained, has_frozen, folds, items)
    clipping = "MaxText clips the gradients' norm at 1 unless gradient_clipping_threshold says otherwise."
    notes.note_resuming(source, "" if has_schedule else "MaxText", remarks, clipping)
    return state


def _trained(training: Training, parameters: Sequence[Parameter]) -> Trained:
    found, has_muon = [], MUON in training.optimizers
    for parameter in parameters:
        own = {group and group.optimizer for group in map(training.members.get, parameter.roles)}
        if len(own) > 1:
            raise ReloomError(
                f"{parameter.name} is one array, but the run did not train all its parts alike. "
                "--unscanned gives each layer its own."
            )
        if optimizer := own.pop():
            is_matrix = len(parameter.bindings[0].slots[0].shape) == 2 and parameter.name not in _ENDS
            if has_muon and (optimizer is MUON) != is_matrix and not _is_router(parameter):
                raise ReloomError(
                    f"The run has the state of {optimizer} for {parameter.name}. MaxText gives Muon every matrix but "
                    "the embedding and the head, and Adam the rest."
                )
            found.append((parameter, optimizer))
    return found


def _is_router(parameter: Parameter) -> bool:
    return parameter.roles[0].endswith("moe.router.weight")


def _as_stored(training: Training, folds: Folds) -> list[Group]:
    """Gives the groups as they would be for the weights with MaxText's scales in them."""
    found = []
    for group in training.groups:
        by_factor: dict[float, list[str]] = {}
        for role in group.members:
            by_factor.setdefault(folds.factors.get(role, 1.0), []).append(role)
        found += [groups.with_factor(replace(group, members=tuple(r)), 1 / f) for f, r in by_factor.items()]
    return found


def _most_common(stored: Sequence[Group], optimizer: Optimizer) -> Group:
    return max(
        (group for group in stored if group.optimizer is optimizer), key=lambda group: len(group.members)
    )


def _rate_flags(source: Training, adam: Group, remarks: Remarks) -> dict[str, Any]:
    shape = source.schedule or (Schedule(style=CONSTANT) if adam.lr == adam.peak_lr else None)
    flags = shape and schedule.flags_for(shape, source.iteration)
    if shape and not flags:
        remarks.differ(TRAINING_SETTING, f"The run's rate {shape}, and MaxText has no such schedule.")
    return flags or {}


def _adam_flags(stored: Sequence[Group], adam: Group) -> dict[str, Any]:
    decaying = [group for group in stored if group.optimizer is ADAMW and group.weight_decay]
    return {
        "opt_type": "adamw",
        **dict(zip(("adam_b1", "adam_b2"), adam.own["betas"], strict=True)),
        "adam_eps": adam.own["eps"],
        "adam_weight_decay": _most_common(decaying, ADAMW).weight_decay if decaying else 0.0,
    }


def _muon_flags(group: Group, adam: Group, trained: Trained, is_by_head: bool) -> dict[str, Any]:
    """Both optimizers have one rate. Only the spectral scale has a factor that can make up for a rate of its own."""
    flags: dict[str, Any] = {
        "opt_type": "muon",
        "muon_beta": group.own["momentum"],
        "muon_per_head_qkv": is_by_head,
    }
    if group.own["scale"] == muon.SPECTRAL and adam.peak_lr and group.peak_lr:
        group = muon.with_factor(group, group.own["factor"] * group.peak_lr / adam.peak_lr)
        flags["muon_consistent_rms"] = group.own["factor"]
    flags["muon_include_routers"] = not any(_is_router(p) and optimizer is ADAMW for p, optimizer in trained)
    return flags | {"muon_weight_decay": group.weight_decay}


def _mask(flag: str, chosen: Sequence[Parameter], parameters: Sequence[Parameter]) -> dict[str, Any]:
    """Each pattern is the shortest ending of a path that takes in no other array."""
    names = {parameter.name for parameter in chosen}
    others = [groups.path_of(each) for each in parameters if each.name not in names and each.is_trained]
    found: dict[str, None] = {}
    for path in map(groups.path_of, chosen):
        endings = [f"/{path[slash.end() :]}" for slash in re.finditer("/", path)][::-1]
        own = next(
            (end for end in endings if not any(f"{end}/" in f"{other}/" for other in others)), f"^{path}"
        )
        found[f"{own}(/|$)"] = None
    return {flag: list(found)} if found else {}


def _judge_groups(source: Training, own: Sequence[Group], folds: Folds, remarks: Remarks) -> None:
    unlike: dict[str, list[str]] = {}
    for group, target in ((group, target) for group in source.groups for target in own):
        if shared := [role for role in target.members if source.members[role] is group]:
            if group.optimizer is MUON and group.own["scale"] == target.own["scale"]:
                group = muon.with_factor(group, target.own["factor"])
            for name, value in group.settings.items():
                if not same(value, target.settings[name], _CLOSE):
                    unlike.setdefault("lr" if name == "peak_lr" else name, []).extend(shared)
    for name, roles in unlike.items():
        listed = some(grouping.patterns(list(dict.fromkeys(roles)), source.members), 4)
        cause = " A scale is folded into them, so they would need a group of their own."
        remarks.differ(
            grouping.WEIGHT_DECAY if name == "weight_decay" else TRAINING_SETTING,
            f"MaxText has one {name}, so {listed} would in effect have another than in the run."
            + (cause if folds.factors.keys() >= set(roles) else ""),
        )


def _lay_out(
    state: State, stored: Training, trained: Trained, has_frozen: bool, folds: Folds, items: str
) -> None:
    """Only a chain at the top of the tree is a list, and only there do the moments lie under `params`."""
    top = "opt_state.inner_states.trainable.inner_state." if has_frozen else "opt_state."
    chains, inner = {ADAMW: top}, "" if has_frozen else "params."
    if MUON in stored.optimizers:
        chains = {ADAMW: f"{top}inner_states.adam.inner_state.", MUON: f"{top}inner_states.muon.inner_state."}
        inner = ""
    small = {"step": np.array(stored.iteration, np.int32)}
    for optimizer, chain in chains.items():
        small[f"{chain}0.count"] = np.array(stored.step, np.int32)
        small[f"{chain}{3 if optimizer is MUON else 2}.count"] = np.array(stored.iteration, np.int32)
    small |= {f"{chains[MUON]}0.ns_coeffs": np.array(muon.JORDANS, np.float32)} if MUON in chains else {}
    for leaf, values in small.items():
        state.files += array_files(
            f"{items}/{leaf}", values.shape, values.shape, [((0,) * values.ndim, from_array(values))]
        )
    state.leaves += small
    state.empty += ["opt_state.1"] if inner else []
    for parameter, optimizer in trained:
        for kind, key in zip(optimizer.moments, ("mu", "nu"), strict=False):
            state.leaves.append(leaf := f"{chains[optimizer]}0.{key}.{inner}{parameter.name}")
            state.files += files_of(parameter, stored.moments[kind], folds.structure, f"{items}/{leaf}")
