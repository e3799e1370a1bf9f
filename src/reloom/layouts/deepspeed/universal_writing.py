"""Writes a Universal Checkpoint that ZeRO stages 1, 2 and 3 all load, on any number of ranks."""

from dataclasses import replace
from typing import Any

from reloom.containers.inert import Global, Object
from reloom.containers.text import json_bytes
from reloom.containers.torch_file import torch_file_parts
from reloom.layouts.base import Options, Written
from reloom.layouts.deepspeed.folders import MODEL_FILE, UNIVERSAL_TRACKER
from reloom.layouts.deepspeed.universal_reading import GLOBAL_STATE
from reloom.layouts.optimizers import adam, live
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.training import Training
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.output import OutputFile

_VERSION = "0.20.3"  # whose loader these files were tried with
_SETTINGS = ("lr", "initial_lr", "betas", "eps", "weight_decay")


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    model.described("deepspeed-universal")
    model = _in_float32(model, remarks)
    training = None
    if model.training:
        adam.note_resuming(model.training, "DeepSpeed", remarks)
        model = live.within_transformers(model, remarks)
        training = live.by_parameter(model)
        training = replace(training, groups=tuple(group for group in training.groups if group.members))
    named, parameters = live.state_dict(model), live.parameters(model)
    owners = {roles: name for name, roles in parameters.items()}
    groups = [group.members for group in training.groups] if training else []
    if idle := tuple(name for name in parameters if not training or name not in training.members):
        groups.append(idle)
    header: dict[str, Any] = {
        "module": {name: tensor for name, (tensor, roles) in named.items() if roles not in owners},
        "param_shapes": [
            {name: Object(Global("torch", "Size"), (named[name][0].shape,)) for name in group}
            for group in groups
        ],
        "shared_params": {n: owners[r] for n, (_, r) in named.items() if r in owners and n not in parameters},
        "global_steps": training.iteration if training else 0,
        "skipped_steps": max(0, training.iteration - training.step) if training else 0,
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": _VERSION,
    }
    contents: dict[str, Any] = {f"zero/{name}/fp32.pt": {"param": named[name][0]} for name in parameters}
    if training:
        contents |= _state_files(training)
        header["lr_scheduler"] = adam.scheduler_record(training) | {
            "last_batch_iteration": training.iteration - 1
        }
        header |= {} if training.samples is None else {"global_samples": training.samples}
    contents |= dict.fromkeys((MODEL_FILE, f"zero_pp_rank_0_{MODEL_FILE}"), header)
    tag = f"global_step{header['global_steps']}_universal"
    config = model.hf_config() | dict.fromkeys(("dtype", "torch_dtype"), FLOAT32.name)
    files = [
        *(OutputFile(f"{tag}/{name}", torch_file_parts(content)) for name, content in contents.items()),
        OutputFile("config.json", [json_bytes(config)]),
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


def _state_files(training: Training) -> dict[str, Any]:
    contents: dict[str, Any] = {}
    for name in training.members:
        contents[f"zero/{name}/step.pt"] = adam.step_tensor(training)
        contents |= {f"zero/{name}/{kind}.pt": {"param": of[name]} for kind, of in training.moments.items()}
    groups = [
        {key: adam.group_record(group)[key] for key in _SETTINGS} | {"params": [number]}
        for number, group in enumerate(training.groups)
    ]
    # Stage 3 copies the first group's settings to every group, so it is given only those that all have.
    common = {key: value for key, value in groups[0].items() if all(g[key] == value for g in groups)}
    # It also gives every group the very same step, and a tensor would be counted up once for each of them.
    for_stage_3 = {
        "state": {0: {"step": training.step}},
        "param_groups": [common | {"params": []}],
    }
    state = {"ds_version": _VERSION, "param_groups": groups, "optimizer_state_dict": for_stage_3}
    return contents | {f"zero/{GLOBAL_STATE}": state}
