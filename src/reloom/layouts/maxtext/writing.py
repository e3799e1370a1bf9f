"""Writes a save as plain zarr, and the flags with which MaxText computes the same model."""

from dataclasses import replace
from typing import Any

from reloom.containers.orbax import tree_file
from reloom.errors import ReloomError
from reloom.layouts.base import Options, Written
from reloom.layouts.dcp.writing import config_file
from reloom.layouts.maxtext import folders, names, optimizer_writing, settings
from reloom.layouts.maxtext.arrays import files_of
from reloom.layouts.maxtext.flags import DEFAULTS, arguments
from reloom.layouts.maxtext.folds import Folds, usual_dtype
from reloom.layouts.maxtext.run_flags import OWN
from reloom.model.differences import describe_losses
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.tensor.dtypes import FLOAT32, FLOAT64


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    structure, model_type = model.described("maxtext"), model.family and model.family.model_type
    block = settings.block_of(model_type)
    if structure.parts != {"lm_head"}:
        raise ReloomError("MaxText's models have an LM head and no other, which is not so of the source.")
    flags = settings.flags_for(structure, model_type)
    if losses := settings.losses(structure, DEFAULTS | flags):
        raise ReloomError(
            f"MaxText cannot compute this model:{describe_losses(losses)}\n"
            "If another value serves, give it with --set KEY=VALUE."
        )
    # MaxText scans gpt-oss only in whole pairs of layers.
    is_scanned = not options.unscanned and not (block == "gpt_oss" and structure["layers"] % 2)
    parameters, folds = names.parameters(structure, block, is_scanned), Folds(structure, DEFAULTS | flags)
    stored = {role: folds.stored(role, tensor) for role, tensor in model.weights.items()}
    folds.record("folded in, dividing", usual_dtype(stored), remarks)
    read_back = {role: folds.unfolded(role, tensor, usual_dtype(stored)) for role, tensor in stored.items()}
    config, model = config_file(model), replace(model, weights=read_back)
    # A selection bias is no parameter, and is saved with the rest of the model's state.
    leaves = {f"{'params.params' if p.is_trained else 'nnx_aux.model'}.{p.name}": p for p in parameters}
    number = max(0, model.training.iteration - 1) if model.training else 0
    items = f"{number}/{folders.ITEMS}"
    files = [f for leaf, p in leaves.items() for f in files_of(p, stored, structure, f"{items}/{leaf}")]
    flags |= {"scan_layers": is_scanned}
    record: dict[str, Any] = {}
    listed, empty = list(leaves), []
    if model.training:
        state = optimizer_writing.state_for(model.training, parameters, folds, items, remarks)
        widest = max(
            (stored[role].dtype for role in model.training.members), key=lambda dtype: dtype.itemsize
        )
        flags |= state.flags | {"weight_dtype": (FLOAT32 if widest == FLOAT64 else widest).name}
        model, record = replace(model, training=state.training), state.record
        files, listed, empty = files + state.files, listed + state.leaves, state.empty
    remarks.facts |= {"save": number, "scanned": is_scanned}
    custom = {"scan_layers": is_scanned, OWN: {"flags": flags, **record}}
    files += [tree_file(items, listed, empty), config, *folders.marker_files(number, custom)]
    return Written(model, files, {leaf: p.roles for leaf, p in leaves.items()}, arguments(flags))
