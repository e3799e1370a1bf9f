"""Writes the keys that torchtitan's checkpoint manager asks for, but for its data loader's."""

from collections.abc import Mapping
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.base import Options, Written
from reloom.layouts.dcp.writing import config_file, container_files
from reloom.layouts.torchtitan.names import (
    RELEASES,
    UNRECORDED_ROPE,
    reordered,
    require_known,
    with_pair_axis,
)
from reloom.layouts.torchtitan.optimizer import state_for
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
    if model.training:
        model, state, objects = state_for(model, release, packed, remarks)
        tensors |= state
    files = [*container_files(tensors, objects, options), config_file(model)]
    return Written(model, files, {binding.name: binding.roles for binding in bindings})
