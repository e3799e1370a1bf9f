"""The state that Lightning and training scripts keep in one torch file with the weights."""

import re
from dataclasses import replace
from typing import Any

from reloom.containers.safetensors import is_safetensors
from reloom.containers.torch_file import read_torch_file
from reloom.families.request import Request
from reloom.layouts.optimizers import loss_scales, records, schedules
from reloom.layouts.optimizers.numbered import with_numbered_state
from reloom.layouts.optimizers.trainer import with_trainer_state
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.stored import is_count

_OPTIMIZERS = re.compile(r"(\w+_)?opt(im(izer)?)?s?(_?[0-9])?(_states?(_dicts?)?)?")
_SCHEDULERS = re.compile(r"(lr_)?schedulers?(_states?(_dict)?)?")
_SCALERS = re.compile(r"MixedPrecision(Plugin)?|native_amp_scaling_state|(\w+_)?scaler(_state(_dict)?)?")
_STEPS = re.compile(r"global_step|step|iter_num|iteration")


def with_saved_state(model: Model, weights: Location, request: Request, ledger: Ledger) -> Model:
    """An optimizer.pt beside a file that holds its own state would be another save's."""
    if weights.name.endswith(".json") or is_safetensors(weights):
        return with_trainer_state(model, weights.parent, request, ledger)
    saved = read_torch_file(weights)
    content = saved.content if isinstance(saved.content, dict) else {}

    def entries(pattern: re.Pattern[str]) -> list[Any]:
        keys = [key for key in content if pattern.fullmatch(str(key))]
        for key in keys:
            ledger.remarks.dropped.pop(key, None)
        return [
            each
            for key in keys
            for each in (content[key] if isinstance(content[key], list) else [content[key]])
        ]

    if not (optimizers := [each for each in entries(_OPTIMIZERS) if isinstance(each, dict)]):
        return with_trainer_state(model, weights.parent, request, ledger)
    ledger.thorough_checks += saved.checksums()

    def positioned(training: Training) -> Training:
        scheduler, scaler = (next(iter(entries(pattern)), None) for pattern in (_SCHEDULERS, _SCALERS))
        # Lightning's global_step counts the steps of all its optimizers.
        sharing = len(optimizers) if "optimizer_states" in content else 1
        step = (
            next(filter(is_count, entries(_STEPS)), 0) // sharing if training.step is None else training.step
        )
        iteration = records.position_in(scheduler, step)
        training = replace(training, iteration=iteration, loss_scale=loss_scales.read(scaler, weights))
        # A scheduler that is stepped once an epoch has a shape that is not counted in steps.
        return training.following(schedules.of_torch(scheduler, iteration) if iteration == step else None)

    return with_numbered_state(model, optimizers, positioned, request, weights, ledger)
