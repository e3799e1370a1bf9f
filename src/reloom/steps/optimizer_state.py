"""`--optimizer`: brings the master weights and the moments to the dtypes that the target resumes from."""

from dataclasses import replace

from reloom.errors import ReloomError, some
from reloom.layouts.optimizers.grouping import WEIGHT_DECAY
from reloom.layouts.optimizers.live import is_adapter, trained_roles
from reloom.layouts.registry import LAYOUTS
from reloom.model.model import Model, common_dtype
from reloom.model.remarks import Remarks
from reloom.steps.base import Target
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT16, FLOAT32, FLOAT64, FLOATS


def judge_offsets(model: Model, shifted: frozenset[str], remarks: Remarks) -> None:
    """Decay draws what is stored to zero, which is a scale of one on the side that stores it less one."""
    groups = model.training.members if model.training else {}
    if decaying := sorted(role for role in shifted if role in groups and groups[role].weight_decay):
        remarks.differ(
            WEIGHT_DECAY,
            f"The run decays {some(decaying, 3)}, which the target stores with another offset of one, and so would "
            "draw towards another value.",
        )


def ready_to_resume(model: Model, target: Target) -> Model:
    training, layout, dtype, remarks = model.training, target.layout, target.dtype, model.remarks
    if training is None:
        return model
    if layout.resumes_from is None:
        able = ", ".join(sorted(name for name, other in LAYOUTS.items() if other.resumes_from))
        raise ReloomError(f"--optimizer cannot write {layout.name}. It writes: {able}.", code="usage")
    if is_adapter(model) and not layout.resumes_adapters:
        able = ", ".join(sorted(name for name, other in LAYOUTS.items() if other.resumes_adapters))
        raise ReloomError(
            f"The state of a LoRA run belongs to its adapter, which --optimizer writes as {able}. "
            "Merging it into its base leaves no state to carry.",
            code="usage",
        )
    if dtype is not None and dtype != FLOAT32 and (layout.resumes_from == "weights" or dtype == FLOAT64):
        raise ReloomError(
            f"With --optimizer, the weights of {layout.name} are the master weights, which --dtype would change.",
            code="usage",
        )
    remarks.facts["step"] = training.iteration
    if layout.resumes_from == "weights" and dtype is None:
        return _with_frozen_as_masters(model)
    # Only a run in float16 scales its loss.
    working = dtype or training.working_dtype or (FLOAT16 if training.loss_scale else model.dtype)
    training = replace(
        training, working_dtype=working, loss_scale=training.loss_scale if working == FLOAT16 else None
    )
    masters = {role: model.weights[role] for role in training.members}
    if others := {t.dtype.name for t in (*masters.values(), *model.moments.values())} - {FLOAT32.name}:
        remarks.change(f"masters and moments of {' and '.join(sorted(others))} cast to float32")
    masters = {role: cast(tensor, FLOAT32, role) for role, tensor in masters.items()}
    model = replace(model.holding(masters), training=training.mapped(lambda role, t: cast(t, FLOAT32, role)))
    return _with_frozen_as_masters(model) if layout.resumes_from == "weights" else model


def _with_frozen_as_masters(model: Model) -> Model:
    """A model is loaded in one dtype, so frozen weights that were narrower would round the masters with them."""
    assert model.training
    trained = model.training.members
    dtype = common_dtype({role: model.weights[role] for role in trained}) or FLOAT32
    frozen = {role: model.weights[role] for role in trained_roles(model) if role not in trained}
    narrow = {
        role: t for role, t in frozen.items() if t.dtype in FLOATS and t.dtype.itemsize < dtype.itemsize
    }
    if narrow:
        model.remarks.change(
            f"{len(narrow):,} frozen weights cast to {dtype.name}, which the master weights have"
        )
    return replace(
        model, weights={**model.weights, **{role: cast(t, dtype, role) for role, t in narrow.items()}}
    )
