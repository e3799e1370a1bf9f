"""Writes the keys that torchtitan's checkpoint manager asks for, but for its data loader's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.base import Options, Written
from reloom.layouts.dcp.writing import config_file, container_files
from reloom.layouts.optimizers import adam
from reloom.layouts.torchtitan.names import (
    RELEASES,
    UNRECORDED_ROPE,
    reordered,
    require_known,
    with_pair_axis,
)
from reloom.model.model import Model
from reloom.model.packing import Binding
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, WORDS
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor, Zeros


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    structure, model_type = model.described("torchtitan"), model.family and model.family.model_type
    require_known(model_type, structure)
    if "lm_head" not in structure.parts:
        raise ReloomError("torchtitan's models have an LM head, which the source lacks.")
    remarks.facts["release"] = options.titan_release or "0.2"
    release = RELEASES[remarks.facts["release"]]
    schema = release.schema(model_type)
    bindings = schema.bind(structure, "torchtitan")

    def packed(values: Mapping[str, Tensor], bindings: list[Binding]) -> dict[str, Tensor]:
        ordered = reordered(values, structure, model_type, into_pairs=True)
        return {b.name: with_pair_axis(b.name, b.pack(ordered)) for b in bindings if b.roles[0] in ordered}

    tensors = packed(model.weights, bindings)
    if structure.tied:
        tensors[schema.spellings(OUTPUT)[0]] = model.weights[WORDS]
    for binding in bindings:  # torchtitan balances every mixture with a bias
        if binding.roles[0].endswith("moe.router.weight"):
            tensors.setdefault(
                f"layers.{binding.layer}.{release.expert_bias}", Zeros(binding.shape[:1], FLOAT32)
            )
    remarks.withdraw(UNRECORDED_ROPE)  # The run's own flavour builds the output too.
    is_unscaled = model_type == "llama" and not structure["rope_scaling"]
    remarks.note(
        "torchtitan takes its settings from a model flavour. Give yours the rope, norm epsilon and routing of "
        + ("config.json, and turn off its scaling of the rope." if is_unscaled else "config.json.")
    )
    objects: dict[str, Any] = {}
    if training := model.training:
        training.require([role for role, slot in structure.slots.items() if slot.trained], "torchtitan")
        adam.note_resuming(training, "torchtitan", remarks)
        training = training.regrouped(lambda role: True, "torchtitan", remarks)
        model = replace(model, training=replace(training, samples=None, schedule={}))
        one_group = replace(training, groups=training.groups[:1])
        trained = release.schema(model_type, for_optimizer=True).bind(structure, "torchtitan")
        for kind, of in training.moments.items():
            tensors |= {
                f"optimizer.state.{name}.{kind}": tensor for name, tensor in packed(of, trained).items()
            }
        for name in (binding.name for binding in trained if binding.slots[0].trained):
            tensors[f"optimizer.state.{name}.step"] = adam.step_tensor(training)
            record = adam.group_record(one_group.groups[0])
            objects |= {f"optimizer.param_groups.{name}.{key}": value for key, value in record.items()}
        objects |= {f"lr_scheduler.{key}": value for key, value in adam.scheduler_record(one_group).items()}
        objects |= {"train_state.step": training.iteration, "train_state.ntokens_seen": 0}
    files = [*container_files(tensors, objects, options), config_file(model)]
    return Written(model, files, {binding.name: binding.roles for binding in bindings})
