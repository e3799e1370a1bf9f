"""Changes to a model. A step is a function from a `Model` to a `Model`, which records in `remarks` what it did.

Merging an adapter and settling the tokens are steps too. They run as a source is opened, so that no `Model` lacks them.
"""

from collections.abc import Callable
from dataclasses import replace

from reloom.model.model import Model
from reloom.model.offsets import recentred
from reloom.steps.base import Target
from reloom.steps.cast import cast_weights
from reloom.steps.merge import judge_rounding
from reloom.steps.optimizer_state import judge_offsets, ready_to_resume
from reloom.steps.quantise import quantise


def _recentre(model: Model, target: Target) -> Model:
    centred = target.layout.centred(model, target.options)
    judge_offsets(model, model.centred ^ centred, model.remarks)
    return recentred(model, centred, model.remarks, may_read=target.may_read)


def _fit_to_layout(model: Model, target: Target) -> Model:
    return target.layout.fit(model, model.remarks)


def _quantise(model: Model, target: Target) -> Model:
    return model if target.layout.quantises else quantise(model, target)


STEPS: tuple[Callable[[Model, Target], Model], ...] = (
    _recentre,
    ready_to_resume,
    cast_weights,
    judge_rounding,
    _fit_to_layout,
    _quantise,
)


def prepared(model: Model, target: Target) -> Model:
    """Gives the model as `convert` writes it, `stream` yields it and `load` builds it. The given one is unchanged."""
    model = replace(model, remarks=replace(model.remarks.copy(), facts={}))
    for step in STEPS:
        model = replace(step(model, target), remarks=model.remarks, source=model.source)
    return model
