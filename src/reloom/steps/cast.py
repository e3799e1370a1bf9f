"""`--dtype`."""

from dataclasses import replace

from reloom.model.model import Model
from reloom.steps.base import Target
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32, FLOATS

# Neighbouring values of a router's selection bias decide which experts run, and 16 bits would merge them.
_KEPT_IN_FLOAT32 = ("selection.bias", "e_score_correction_bias", "expert_bias")


def cast_weights(model: Model, target: Target) -> Model:
    dtype = target.dtype or target.layout.dtype
    if dtype is None or model.training:  # There it names the dtype of the working copy.
        return model
    tensors, changed, kept = dict(model.weights), set[str](), 0
    for role, tensor in model.weights.items():
        if tensor.dtype == FLOAT32 and dtype.itemsize < 4 and role.endswith(_KEPT_IN_FLOAT32):
            kept += 1
        elif tensor.dtype in FLOATS:
            tensors[role] = cast(tensor, dtype, model.origins[role][0])
            changed.add(tensor.dtype.name)
    if changed := changed - {dtype.name}:
        exception = f"; {kept:,} router biases kept in float32" if kept else ""
        model.remarks.change(f"{' and '.join(sorted(changed))} cast to {dtype.name}{exception}")
    return replace(model, weights=tensors)
