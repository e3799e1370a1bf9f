"""Writes what `get_state_dict` gives for a transformers model and its AdamW, as {"model": ..., "optim": ...}."""

from typing import Any

from reloom.containers.dcp_writing import Chunked, dcp_files
from reloom.containers.text import json_bytes
from reloom.layouts.base import Options, Written
from reloom.layouts.optimizers import adam, live
from reloom.layouts.shards import DEFAULT_SHARD_BYTES
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.training import Training
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import OutputFile

_CHUNK_BYTES = 64 << 20  # a rank loads the whole of each chunk that it needs a part of


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    named = live.state_dict(model)
    tensors = {f"model.{name}": tensor for name, (tensor, _) in named.items()}
    objects: dict[str, Any] = {}
    if model.training:
        adam.note_resuming(model.training, "the training script", remarks)
        model = live.within_transformers(model, remarks)
        training = live.by_parameter(model)
        for name in training.members:
            tensors[f"optim.state.{name}.step"] = adam.step_tensor(training)
            tensors |= {f"optim.state.{name}.{kind}": of[name] for kind, of in training.moments.items()}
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
    config = model.hf_config()
    if dtype := model.dtype:
        config["dtype"] = config["torch_dtype"] = dtype.name
    return OutputFile("config.json", [json_bytes(config)])


def _settings(training: Training) -> dict[str, Any]:
    objects = {f"scheduler.{key}": value for key, value in adam.scheduler_record(training).items()}
    for number, group in enumerate(training.groups):
        record = adam.group_record(group) | {"params": list(group.members)}
        objects |= {f"optim.param_groups.{number}.{key}": value for key, value in record.items()}
    return objects | ({} if training.samples is None else {"progress.samples": training.samples})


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
