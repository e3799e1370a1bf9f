"""`reloom inspect`: what a checkpoint holds, as plain data."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from functools import cache
from operator import attrgetter
from typing import Any

from reloom.compare.finite_values import examine
from reloom.compare.listing import Listing, tensors_in_files
from reloom.compare.sides import Reading
from reloom.errors import ReloomError, StorageError
from reloom.layouts.registry import recognised, saves_in
from reloom.model.architecture import Architecture
from reloom.model.model import Model
from reloom.model.source import PathLike
from reloom.model.training import TRAINING_STATE
from reloom.opening.checkpoints import Opening, detect
from reloom.opening.companions import left_behind
from reloom.opening.hub import locate
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor
from reloom.workers.threads import Progress, Threads

_MOST_SAVES_OPENED = 20
_NOTHING: dict[str, Any] = {
    **dict.fromkeys(
        ["layout", "model_type", "architectures", "obstacle", "architecture", "iteration", "resumable"]
    ),
    **{key: {} for key in ("details", "left_behind", "not_weights", "tensors")},
    **{key: [] for key in ("companions", "changes", "warnings")},
}


def inspect(
    path: PathLike, reading: Reading, values: bool = False, progress: Progress | None = None
) -> dict[str, Any]:
    """Shows whatever can be opened. What stands in the way of converting it is under `refusal`."""
    location, ledger = locate(path, download=values), Listing()
    found: dict[str, Any] = _NOTHING | {"path": str(location)}
    refusal = None
    try:
        model = Opening(**reading, download=False).model(_newest_save(location), ledger)
        found = describe(model)
        tensors = dict(model.tensors) | ledger.tensors
        ledger.close()
        found["resumable"] = _resumability(model, reading)
    except StorageError:
        raise
    except ReloomError as error:
        refusal = error
    saves = _saves(location, found.get("iteration"), refusal is None)
    if refusal:
        if found["layout"] is None:
            tensors = ledger.stored or ({} if saves else tensors_in_files(location))
            if not tensors and not saves:
                raise refusal
            with suppress(ReloomError):
                found["layout"] = detect(location, reading.get("from_"))[0].name
            found |= {
                "details": ledger.remarks.facts,
                "not_weights": ledger.remarks.dropped,
                "warnings": ledger.remarks.warnings,
            }
        found |= _sizes(tensors)
        found["tensors"] = {
            name: found["tensors"].get(name) or _entry(t, [name]) for name, t in tensors.items()
        }
    found |= {"saves": saves, "refusal": refusal and {"code": refusal.code, "message": str(refusal)}}
    if values:
        found["values"] = examine(
            tensors, [*ledger.checks, *ledger.thorough_checks], Threads(places=[location]), progress
        )
    return found


def _newest_save(path: Location) -> Location:
    """A Trainer's run has no tracker, so its folder is no checkpoint by itself."""
    whole = [] if recognised(path) else [save for save in saves_in(path) if not save.unfinished]
    return whole[-1].path if whole else path


def _resumability(model: Model, reading: Reading) -> dict[str, Any] | None:
    """It is None if the checkpoint holds no training state at all."""
    if not any(
        reason.startswith(TRAINING_STATE)
        for reason in (*model.remarks.dropped.values(), *left_behind(model).values())
    ):
        return None
    try:
        training = Opening(**reading, download=False, optimizer=True).model(model.source.path).training
    except StorageError:
        raise
    except ReloomError as refusal:
        return {"step": None, "samples": None, "obstacle": str(refusal)}
    assert training
    return {"step": training.iteration, "samples": training.samples, "obstacle": None}


def _saves(run: Location, opened: str | None, is_sound: bool) -> list[dict[str, Any]]:
    saves = saves_in(run)
    problems = {save.name: save.unfinished for save in saves}
    for save in saves[-_MOST_SAVES_OPENED:]:
        if not save.unfinished and not (is_sound and save.name == opened):
            ledger = Listing()
            try:
                Opening().model(save.path, ledger)
            except ReloomError as refusal:  # with its tensors listed, only settings are wanting
                problems[save.name] = "" if ledger.stored else str(refusal).splitlines()[0]
    return [
        {
            "name": s.name,
            "iteration": s.number,
            "complete": not problems[s.name],
            "problem": problems[s.name] or None,
        }
        for s in saves
    ]


_name_of = cache(attrgetter("name"))  # NumPy works a dtype's name out each time.


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    dtypes: Counter[str] = Counter()
    for tensor in tensors.values():
        dtypes[_name_of(tensor.dtype)] += tensor.size
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    return {"parameters": dtypes.total(), "bytes": nbytes, "dtypes": dict(dtypes.most_common())}


def _entry(tensor: Tensor, stored_as: Iterable[str]) -> dict[str, Any]:
    return {"shape": list(tensor.shape), "dtype": _name_of(tensor.dtype), "stored_as": list(stored_as)}


def describe(model: Model) -> dict[str, Any]:
    source, remarks = model.source, model.remarks
    config = model.hf_config()
    return {
        "path": str(source.path),
        "layout": source.layout,
        "model_type": config.get("model_type"),
        "architectures": config.get("architectures"),
        "obstacle": model.obstacle or None,
        "architecture": model.architecture and _notable_settings(model.architecture),
        "details": remarks.facts,
        "iteration": source.iteration,
        "resumable": None,
        **_sizes(model.tensors),
        "companions": list(model.companions),
        "left_behind": left_behind(model),
        "not_weights": remarks.dropped,
        "changes": [change.text for change in remarks.changes],
        "warnings": remarks.warnings,
        "tensors": {role: _entry(tensor, model.origins[role]) for role, tensor in model.tensors.items()},
    }


def _notable_settings(arch: Architecture) -> dict[str, Any]:
    """Gives all but those that are at their default, which mostly means that the model has no such thing."""
    values = {entry.name: (getattr(arch, entry.name), entry.default) for entry in fields(arch)}
    return {
        name: sorted(value) if isinstance(value, frozenset | tuple) else value
        for name, (value, default) in values.items()
        if (value != {} if default is MISSING else value != default)
    }
