"""`--optimizer`: what reading and writing the training state have in common, whatever the layout."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError, StorageError
from reloom.layouts.base import Layout
from reloom.layouts.registry import LAYOUTS
from reloom.model.ledger import Ledger, Remarks
from reloom.model.model import Model
from reloom.opening.checkpoints import PathLike, Source, open_source
from reloom.storage.location import Location
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT32, FLOAT64, DType


def open_with_state(path: PathLike | Location, **reading: Any) -> Source:
    ledger = Ledger(optimizer=True)
    source = open_source(path, ledger=ledger, **reading)
    ledger.close()
    if source.model.training is None:
        raise ReloomError(f"reloom reads no optimizer state from the layout {source.layout.name}.")
    return source


def resumability(source: Source, **reading: Any) -> dict[str, Any] | None:
    """For `inspect`. None if the checkpoint shows no sign of any training state."""
    reasons = (*source.ledger.dropped.values(), *source.left_behind().values())
    if not any(reason.startswith("training state") for reason in reasons):
        return None
    try:
        training = open_with_state(source.path, **reading).model.training
    except StorageError:
        raise
    except ReloomError as refusal:
        return {"step": None, "samples": None, "obstacle": str(refusal)}
    assert training
    return {"step": training.iteration, "samples": training.samples, "obstacle": None}


def ready_to_resume(model: Model, layout: Layout, dtype: DType | None, remarks: Remarks) -> Model:
    training = model.training
    assert training
    if layout.resumes_from is None:
        able = ", ".join(sorted(name for name, other in LAYOUTS.items() if other.resumes_from))
        raise ReloomError(f"--optimizer cannot write {layout.name}. It writes: {able}.", code="usage")
    if dtype is not None and dtype != FLOAT32 and (layout.resumes_from == "weights" or dtype == FLOAT64):
        raise ReloomError(
            f"With --optimizer, the weights of {layout.name} are the master weights, which --dtype would change.",
            code="usage",
        )
    remarks.facts["step"] = training.iteration
    remarks.warnings.append(
        "The random state, the data loader's position and any loss scale are not carried. "
        + (
            "The source does not record how many samples the run has consumed."
            if training.samples is None
            else f"The run has consumed {training.samples:,} samples."
        )
    )
    if layout.resumes_from == "weights" and dtype is None:
        return model
    training = replace(training, working_dtype=dtype or training.working_dtype or model.dtype)
    masters = {role: model.weights[role] for role in training.members}
    if others := {t.dtype.name for t in (*masters.values(), *model.moments.values())} - {FLOAT32.name}:
        remarks.changes.append(f"masters and moments of {' and '.join(sorted(others))} cast to float32")
    masters, *moments = (
        {role: cast(tensor, FLOAT32, role) for role, tensor in tensors.items()}
        for tensors in (masters, *training.moments.values())
    )
    training = replace(training, moments=dict(zip(training.moments, moments, strict=True)))
    return replace(model.holding(masters), training=training)
