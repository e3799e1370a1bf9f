"""`--optimizer`: brings the master weights and the moments to the dtypes that the target resumes from."""

from dataclasses import replace

from reloom.errors import ReloomError
from reloom.layouts.registry import LAYOUTS
from reloom.model.model import Model
from reloom.steps.base import Target
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32, FLOAT64


def ready_to_resume(model: Model, target: Target) -> Model:
    training, layout, dtype, remarks = model.training, target.layout, target.dtype, model.remarks
    if training is None:
        return model
    if layout.resumes_from is None:
        able = ", ".join(sorted(name for name, other in LAYOUTS.items() if other.resumes_from))
        raise ReloomError(f"--optimizer cannot write {layout.name}. It writes: {able}.", code="usage")
    if dtype is not None and dtype != FLOAT32 and (layout.resumes_from == "weights" or dtype == FLOAT64):
        raise ReloomError(
            f"With --optimizer, the weights of {layout.name} are the master weights, which --dtype would change.",
            code="usage",
        )
    remarks.facts["step"] = training.iteration
    if layout.resumes_from == "weights" and dtype is None:
        return model
    training = replace(training, working_dtype=dtype or training.working_dtype or model.dtype)
    masters = {role: model.weights[role] for role in training.members}
    if others := {t.dtype.name for t in (*masters.values(), *model.moments.values())} - {FLOAT32.name}:
        remarks.change(f"masters and moments of {' and '.join(sorted(others))} cast to float32")
    masters, *moments = (
        {role: cast(tensor, FLOAT32, role) for role, tensor in tensors.items()}
        for tensors in (masters, *training.moments.values())
    )
    training = replace(training, moments=dict(zip(training.moments, moments, strict=True)))
    return replace(model.holding(masters), training=training)
