"""Writes what `get_state_dict` gives for a transformers model and its optimizers, as {"model": ..., "optim": ...}."""

from dataclasses import replace
from typing import Any

from reloom.containers.dcp_writing import Chunked, dcp_files
from reloom.containers.text import json_bytes
from reloom.layouts.base import Options, Written
from reloom.layouts.optimizers import live, loss_scales, muon, notes, records
from reloom.layouts.optimizers.own_names import in_memory
from reloom.layouts.peft.reading import ADAPTER_CONFIG
from reloom.layouts.shards import DEFAULT_SHARD_BYTES
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.training import Training
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import OutputFile

_CHUNK_BYTES = 64 << 20  # a rank loads the whole of each chunk that it needs a part of


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    model = in_memory(model) if model.training else model
    named = live.state_dict(model)
    tensors = {f"model.{name}": tensor for name, (tensor, _) in named.items()}
    objects: dict[str, Any] = {}
    if source := model.training:
        model = live.with_muon_of(muon.TORCH, live.within_transformers(model, remarks), remarks)
        training = live.by_parameter(model)
        # Each optimizer's groups stand together, as `get_state_dict` has them for a list of optimizers.
        kinds = [group.optimizer for group in training.groups]
        groups = tuple(sorted(training.groups, key=lambda group: kinds.index(group.optimizer)))
        training, source = replace(training, groups=groups), replace(source, groups=groups)
        notes.note_resuming(source, "the training script", remarks, *notes.for_a_script(model, training))
        for name in training.members:
            tensors |= {
                f"optim.state.{name}.{kind}": t for kind, t in records.state_record(training, name).items()
            }
        objects = _settings(training)
    files = [*container_files(tensors, objects, options), config_file(model)]
    return Written(model, files, {f"model.{name}": roles for name, (_, roles) in named.items()})


def container_files(
    tensors: dict[str, Tensor], objects: dict[str, Any], options: Options
) -> list[OutputFile]:
    # Several files, since each takes only one write at a time.
    quarter = max(_CHUNK_BYTES, sum(tensor.nbytes for tensor in tensors.values()) // 4)
    chunked = {key: _chunked(tensor) for key, tensor in tensors.items()}
    return dcp_files("", chunked, objects, options.max_shard_size or min(DEFAULT_SHARD_BYTES, quarter))


def config_file(model: Model) -> OutputFile:
    if live.is_adapter(model):
        return OutputFile(ADAPTER_CONFIG, [json_bytes(model.config)])
    config = model.hf_config()
    if dtype := model.dtype:
        config["dtype"] = config["torch_dtype"] = dtype.name
    return OutputFile("config.json", [json_bytes(config)])


def _settings(training: Training) -> dict[str, Any]:
    entries: dict[str, dict[str, Any]] = {}
    for number, optimizer in enumerate(optimizers := training.optimizers):
        own = [group for group in training.groups if group.optimizer is optimizer]
        name = f"scheduler.{number}" if len(optimizers) > 1 else "scheduler"
        entries[name] = records.scheduler_record(own, training.iteration)
    for number, group in enumerate(training.groups):
        entries[f"optim.param_groups.{number}"] = records.group_record(group) | {
            "params": list(group.members)
        }
    entries |= {} if training.samples is None else {"progress": {"samples": training.samples}}
    entries |= {"scaler": loss_scales.for_torch(training.loss_scale)} if training.loss_scale else {}
    return {f"{name}.{key}": value for name, record in entries.items() for key, value in record.items()}


def _chunked(tensor: Tensor) -> Chunked:
    origin = (0,) * len(tensor.shape)
    if tensor.nbytes <= _CHUNK_BYTES:
        return Chunked(tensor.shape, [(origin, tensor)])
    rows = tensor.shape[0]
    step = max(1, rows * _CHUNK_BYTES // tensor.nbytes)
    starts = range(0, rows, step)
    return Chunked(
        tensor.shape, [((n, *origin[1:]), tensor.narrow(0, n, min(n + step, rows))) for n in starts]
    )
