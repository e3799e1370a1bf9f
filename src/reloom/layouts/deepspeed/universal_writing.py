"""Writes a Universal Checkpoint that ZeRO stages 1, 2 and 3 all load, on any number of ranks."""

import json
import re
from dataclasses import replace
from typing import Any

from reloom.containers.inert import Global, Object
from reloom.containers.torch_file import torch_file_parts
from reloom.errors import ReloomError, some
from reloom.layouts.base import Options, Written
from reloom.layouts.dcp.writing import config_file
from reloom.layouts.deepspeed.folders import MODEL_FILE, UNIVERSAL_TRACKER
from reloom.layouts.deepspeed.optimizer import BY_HEAD
from reloom.layouts.deepspeed.universal_reading import GLOBAL_STATE
from reloom.layouts.optimizers import live, loss_scales, muon, notes, records, schedules
from reloom.model.model import Model
from reloom.model.optimizers import ADAMW, MUON
from reloom.model.remarks import Difference, Remarks
from reloom.model.training import Group, Training
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.output import OutputFile

_VERSION = "0.20.3"  # whose loader these files were tried with
_SPARED_BY_MUON = re.compile("embed|lm_head")
_WHERE_MUON_LOADS = (
    f"DeepSpeed {_VERSION} loads Muon's averages in stages 1 and 2, on one rank or with the optimizer offloaded, "
    "and otherwise stops with an error."
)

FROZEN_WEIGHTS = Difference(
    "frozen-weights",
    "DeepSpeed restores no frozen parameter from a Universal Checkpoint, and the run had some.",
    "Build the script's model from the run's own weights, which `--to hf` writes, and accept this.",
)


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    if not live.is_adapter(model):
        model.described("deepspeed-universal")
    model = _in_float32(model, remarks)
    training, settings = None, {}
    if source := model.training:
        model = live.with_muon_of(muon.DEEPSPEED, live.within_transformers(model, remarks), remarks)
        training = live.by_parameter(model)
        training = replace(training, groups=tuple(group for group in training.groups if group.members))
        settings = _settings(model, training)
        more = notes.for_a_script(model, training)
        more += [f"Its config needs {json.dumps(settings)}."] if settings else []
        more += [_WHERE_MUON_LOADS] if MUON in training.optimizers else []
        notes.note_resuming(replace(source, groups=training.groups), "DeepSpeed", remarks, *more)
    named, parameters = live.state_dict(model), live.parameters(model)
    owners = {roles: name for name, roles in parameters.items()}
    groups = [group.members for group in training.groups] if training else []
    if idle := tuple(name for name in parameters if not training or name not in training.members):
        groups.append(idle)
    if training and idle and not live.is_adapter(model):
        remarks.differ(
            FROZEN_WEIGHTS,
            f"The run froze {some(idle, 3)}, and DeepSpeed would leave them as the script built them. "
            "Convert the run with --to hf too, and build the model from that.",
        )
    header: dict[str, Any] = {
        "module": {name: tensor for name, (tensor, roles) in named.items() if roles not in owners},
        "param_shapes": [
            {name: Object(Global("torch", "Size"), (named[name][0].shape,)) for name in group}
            for group in groups
        ],
        "shared_params": {n: owners[r] for n, (_, r) in named.items() if r in owners and n not in parameters},
        "global_steps": training.iteration if training else 0,
        "skipped_steps": max(0, training.iteration - training.step) if training and training.step else 0,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": _VERSION,
    }
    contents: dict[str, Any] = {f"zero/{name}/fp32.pt": {"param": named[name][0]} for name in parameters}
    if training:
        contents |= _state_files(training)
        header["lr_scheduler"] = records.scheduler_record(training.groups, training.iteration) | {
            "last_batch_iteration": training.iteration - 1
        }
        header |= {} if training.samples is None else {"global_samples": training.samples}
        header |= {"ds_config": settings} if settings else {}
    contents |= dict.fromkeys((MODEL_FILE, f"zero_pp_rank_0_{MODEL_FILE}"), header)
    tag = f"global_step{header['global_steps']}_universal"
    files = [
        *(OutputFile(f"{tag}/{name}", torch_file_parts(content)) for name, content in contents.items()),
        config_file(model),
        OutputFile(UNIVERSAL_TRACKER, [tag.encode()], makes_loadable=True),
    ]
    return Written(model, files, {name: roles for name, (_, roles) in named.items()})


def _in_float32(model: Model, remarks: Remarks) -> Model:
    others = {role: model.weights[role] for role in live.trained_roles(model)}
    others = {role: tensor for role, tensor in others.items() if tensor.dtype != FLOAT32}
    if others:
        names = " and ".join(sorted({tensor.dtype.name for tensor in others.values()}))
        remarks.change(f"{names} cast to float32, the only dtype of a Universal Checkpoint")
    return replace(model, weights={**model.weights, **{r: cast(t, FLOAT32, r) for r, t in others.items()}})


def _settings(model: Model, training: Training) -> dict[str, Any]:
    """Gives the part of DeepSpeed's config that its loader does not restore."""
    found: dict[str, Any] = {}
    if training.schedule and len(peaks := {group.peak_lr for group in training.groups}) == 1:
        found["scheduler"] = schedules.for_deepspeed(training.schedule, peaks.pop(), training.iteration)
    if MUON in training.optimizers:
        training.require_optimizers((MUON, ADAMW), "DeepSpeed beside Muon")
        for name, group in training.members.items():
            is_matrix = len(training.state_of(name)[group.optimizer.moments[0]].shape) > 1
            if (is_matrix and not _SPARED_BY_MUON.search(name.lower())) != (group.optimizer is MUON):
                raise ReloomError(
                    f"The run trained {name} with {group.optimizer}. DeepSpeed gives Muon every matrix but the "
                    "embeddings and the head, so it would need a state that the run never had."
                )
        is_by_head = training.matrices != live.muon_matrices(model)
        found["optimizer"] = {"type": "Muon", "params": {BY_HEAD: is_by_head}}
    return {name: section for name, section in found.items() if section}


def _group_record(group: Group) -> dict[str, Any]:
    rates = {"lr": group.lr, "initial_lr": group.peak_lr, "weight_decay": group.weight_decay}
    return rates | (
        {"use_muon": True, "momentum": group.own["momentum"]} if group.optimizer is MUON else dict(group.own)
    )


def _state_files(training: Training) -> dict[str, Any]:
    contents = {
        f"zero/{name}/{kind}.pt": tensor if kind == "step" else {"param": tensor}
        for name in training.members
        for kind, tensor in records.state_record(training, name).items()
    }
    groups = [_group_record(group) | {"params": [number]} for number, group in enumerate(training.groups)]
    # Stage 3 copies the first group's settings to every group, so it is given only those that all have.
    common = {key: value for key, value in groups[0].items() if all(g.get(key) == value for g in groups)}
    # It also gives every group the very same step, and a tensor would be counted up once for each of them.
    for_stage_3 = {
        "state": {0: {"step": training.step}},
        "param_groups": [common | {"params": []}],
    }
    state: dict[str, Any] = {
        "ds_version": _VERSION,
        "param_groups": groups,
        "optimizer_state_dict": for_stage_3,
    }
    if training.loss_scale:
        state |= {
            "loss_scaler": loss_scales.for_deepspeed(training.loss_scale, training.iteration),
            "dynamic_loss_scale": True,
        }
    return contents | {f"zero/{GLOBAL_STATE}": state}
