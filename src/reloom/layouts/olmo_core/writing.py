"""Writes what OLMo-core's checkpointer loads, and a config.json from which it builds the model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reloom.containers.text import json_bytes
from reloom.containers.torch_file import torch_file_parts
from reloom.layouts.base import Options, Written
from reloom.layouts.dcp.writing import container_files
from reloom.layouts.olmo_core import folders, names
from reloom.layouts.olmo_core.experiment import dataset_section
from reloom.layouts.olmo_core.model_writing import BIAS_RATE, model_config
from reloom.layouts.olmo_core.optimizer import state_for
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.roles import VOCABULARY_ROLES
from reloom.model.training import TRAINING_SETTING
from reloom.tensor.lazy import Tensor, Zeros, concat
from reloom.tensor.output import OutputFile


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    padded = _padded(model, options.pad_vocab_multiple or 1, remarks)
    structure = padded.described("olmo-core")
    config = {"model": model_config(structure), "dataset": dataset_section(model)}
    bindings = names.schema(structure).bind(structure, "olmo-core")

    def packed(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            b.name: names.without_expert_axis(b.name, b.pack(values))
            for b in bindings
            if b.roles[0] in values
        }

    weights = packed(padded.weights)
    weights |= {names.HEAD: weights[names.EMBEDDING]} if structure.tied else {}
    tensors = {f"model.{name}": tensor for name, tensor in weights.items()}
    if structure["router_selection_bias"]:
        remarks.note(
            f"Training moves the routers' biases by bias_gamma, which config.json sets to {BIAS_RATE}."
        )
    objects: dict[str, Any] = {}
    files = []
    if padded.training:
        parameters = {binding.name: binding.roles for binding in bindings if binding.slots[0].trained}
        state = state_for(padded, parameters, packed, options, remarks)
        model, objects = replace(padded, training=state.training), state.objects
        tensors |= state.tensors
        config["train_module"] = state.train_module
        config["model"] |= {"freeze_params": state.frozen} if state.frozen else {}
        files += [
            OutputFile(folders.TRAINER, torch_file_parts(state.trainer)),
            OutputFile(folders.FINISHED, [json_bytes({"ephemeral": False})], makes_loadable=True),
        ]
    else:
        remarks.note(
            f"It has no trainer's state, so give OLMo-core the folder {folders.WEIGHTS} as its load_path."
        )
    inner = [
        replace(f, name=f"{folders.WEIGHTS}/{f.name}") for f in container_files(tensors, objects, options)
    ]
    files = [OutputFile(folders.CONFIG, [json_bytes(config)]), *inner, *files]
    return Written(model, files, {f"model.{binding.name}": binding.roles for binding in bindings})


def _padded(model: Model, multiple: int, remarks: Remarks) -> Model:
    structure = model.described("olmo-core")
    if not (more := -structure["vocab_size"] % multiple):
        return model

    def pad(role: str, tensor: Tensor) -> Tensor:
        zeros = Zeros((more, *tensor.shape[1:]), tensor.dtype)
        return concat([tensor, zeros], 0) if role in VOCABULARY_ROLES else tensor

    rows = structure["vocab_size"] + more
    remarks.change(f"vocabulary padded with zeros to {rows:,} rows")
    if model.training:
        remarks.differ(
            TRAINING_SETTING,
            f"OLMo-core does not mask padding, so the {more:,} rows of --pad-vocab-multiple would change the loss.",
        )
    return replace(
        model,
        structure=structure.changed(vocab_size=rows),
        weights={role: pad(role, tensor) for role, tensor in model.weights.items()},
        training=model.training and model.training.mapped(pad),
    )
