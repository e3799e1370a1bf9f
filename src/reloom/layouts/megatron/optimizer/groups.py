"""Puts a run in the groups that Megatron makes from its flags, and describes its chain of optimizers."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from reloom.errors import some
from reloom.layouts.megatron.optimizer.records import Kind, decays, is_embedding
from reloom.layouts.optimizers import grouping, loss_scales, records
from reloom.model.model import Model
from reloom.model.optimizers import ADAMW, MUON
from reloom.model.remarks import Remarks
from reloom.model.training import TRAINING_SETTING, Group, Training

FORM = "fully_reshardable"


def regrouped(model: Model, training: Training, remarks: Remarks) -> dict[Kind, Group]:
    """Megatron has one decay and one rate, but for the embedding and the head, which may share a second rate."""
    groups = [group for group in training.groups if group.members]
    usual = next((g for g in groups if not all(map(is_embedding, g.members))), groups[0])
    kinds = {
        role: Kind(
            group.optimizer, decays(model, role), is_embedding(role) and group.peak_lr != usual.peak_lr
        )
        for role, group in training.members.items()
    }
    apart = [group for group in groups if any(kinds[role].is_decoupled for role in group.members)]
    rates = {False: usual, True: apart[0] if apart else usual}
    firsts = {group.optimizer: group for group in reversed(groups)}
    unlike = {name for g in groups for name, value in g.own.items() if value != firsts[g.optimizer].own[name]}
    for role, group in training.members.items():
        rate = rates[bool(apart) and is_embedding(role)]
        unlike |= set() if _agree((group.lr, rate.lr), (group.peak_lr, rate.peak_lr)) else {"lr"}
    if unlike:
        remarks.differ(
            TRAINING_SETTING,
            f"The run's parameter groups differ in {some(sorted(unlike))}, and Megatron's flags give one value to all, "
            "but for a second rate of the embedding and the head. dcp, hf and deepspeed-universal keep the groups.",
        )
    decay = next(
        (g.weight_decay for g in sorted(groups, key=lambda g: g.optimizer is not MUON) if g.weight_decay), 0.0
    )
    if others := [g for g in groups if g.weight_decay and not _agree((g.weight_decay, decay))]:
        remarks.differ(
            grouping.WEIGHT_DECAY,
            f"Megatron has one weight decay, so {some(others[0].members, 3)} would have {decay:g} in the place of "
            f"{others[0].weight_decay:g}. --to dcp and --to deepspeed-universal keep the groups.",
        )
    grouping.judge_decay(groups, lambda role: decays(model, role), "Megatron", remarks)
    return {
        kind: replace(
            firsts[kind.optimizer],
            members=tuple(role for role in kinds if kinds[role] == kind),
            lr=rates[kind.is_decoupled].lr,
            peak_lr=rates[kind.is_decoupled].peak_lr,
            weight_decay=decay * kind.decays,
        )
        for kind in sorted(
            set(kinds.values()), key=lambda k: (k.is_decoupled, k.optimizer is not MUON, not k.decays)
        )
    }


def _agree(*pairs: tuple[float, float]) -> bool:
    return all(math.isclose(*pair, rel_tol=1e-9) for pair in pairs)


def chained(
    training: Training, kinds: Iterable[Kind], experts: set[str], is_distributed: bool
) -> dict[Any, Any]:
    """`experts` are the roles that are spread in a way of their own, and so have groups and optimizers of their own.

    The layer-wise optimizer, which a distributed Muon is, takes the experts' groups too.
    """
    schedule, has_muon = training.megatron_schedule, MUON in training.optimizers
    chain: dict[tuple[bool, bool], list[dict[str, Any]]] = {}
    for kind, group in zip(kinds, training.groups, strict=True):
        least = (
            schedule.get("decoupled_min_lr", schedule["min_lr"]) if kind.is_decoupled else schedule["min_lr"]
        )
        record = {
            "lr": group.lr,
            "weight_decay": group.weight_decay,
            "max_lr": group.peak_lr,
            "min_lr": least,
        }
        if kind.optimizer is ADAMW:
            record = {
                k: v for k, v in records.group_record(replace(group, kernel={})).items() if k != "initial_lr"
            } | record
            record |= {
                "step": training.step,
                "bias_correction": True,
                **({"optimizer": "adam"} if has_muon else {}),
            }
        else:
            record["momentum"] = group.own["momentum"]
        record |= {"wd_mult": float(kind.decays), "lr_mult": 1.0, "is_decoupled_lr": False}
        record["default_config"] = not kind.is_decoupled
        is_adams = kind.optimizer is ADAMW
        # A distributed Adam looks for its groups by their settings, so it can be given more than it needs.
        found = (
            {False, bool(experts)}
            if is_adams and not has_muon
            else {role in experts for role in group.members}
        )
        for is_expert in sorted(found):
            home = chain.setdefault((is_adams, is_expert and (is_adams or not is_distributed)), [])
            home.append(record | {"is_expert_parallel": is_expert})
    scaler = {"grad_scaler": loss_scales.for_megatron(training.loss_scale)} if training.loss_scale else {}
    states: list[dict[str, Any]] = []
    for (is_adams, _), groups in sorted(chain.items()):
        own = {"param_groups": groups}
        more = {"param_state_sharding_type": FORM, **scaler} if is_adams else {}
        states.append({"optimizer": own, **more} if is_distributed else own)
    return states[0] if len(states) == 1 else dict(enumerate(states))
