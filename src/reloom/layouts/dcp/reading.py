"""Reads a transformers model from a distributed checkpoint, however the training script nested it."""

from dataclasses import replace
from functools import partial

from reloom.containers.dcp import METADATA, Dcp, read_dcp
from reloom.containers.dcp_safetensors import SHARD, read_sharded_safetensors
from reloom.containers.text import read_json
from reloom.errors import ReloomError
from reloom.families.hf_names import read_hf_names
from reloom.families.request import Request
from reloom.layouts import automodel
from reloom.layouts.averages import LIGHTNINGS_LIVE
from reloom.layouts.base import Adapter
from reloom.layouts.dcp.folders import (
    TRAINER_MODEL,
    TRAINER_OPTIMIZER,
    automodel_folders,
    recognise,
    weights_folder,
)
from reloom.layouts.dcp.keys import read_keys
from reloom.layouts.dcp.optimizer import training_in, under_keys, with_automodels_schedule
from reloom.layouts.nearby_config import config_near
from reloom.layouts.one_save import judge_dcp
from reloom.layouts.optimizers.adapters import with_named_state
from reloom.layouts.optimizers.attaching import with_state
from reloom.layouts.optimizers.records import no_state
from reloom.layouts.optimizers.trainer import with_position
from reloom.layouts.peft.in_saves import saved_adapter
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.training import Training
from reloom.storage.location import Location

# Under `v4_compatible`, Automodel's config.json is a copy of the base's, and this one is the run's.
_AS_TRAINED = "config.v5.json"
_BESIDE_AN_AVERAGE = ("ema", "ema_model", "model_ema", "ema_state_dict", LIGHTNINGS_LIVE)
_NESTS = ("app", "state", "checkpoint", "state_dict", "model_state_dict", "model_state", "module", "model")


def read(path: Location, request: Request, ledger: Ledger) -> Model | Adapter:
    folder, state = weights_folder(path), None
    if save := automodel.save_at(folder):
        automodel.require_finished(save)
        ledger.remarks.facts["checkpoint"] = save.name
    dcp = None
    if not (folder / METADATA).is_file() and any(map(SHARD.fullmatch, folder.names())):
        ledger.add(read_sharded_safetensors(folder))
    else:
        dcp = read_keys(folder, request, ledger)
    if request.optimizer:
        state = under_keys(_state(folder, dcp, ledger), [*ledger.tensors, *ledger.remarks.dropped], folder)
    if not ledger.tensors:
        raise ReloomError(f"{folder} holds no weights.")
    if adapter := saved_adapter(request, ledger):
        resumed = partial(with_named_state, state=state, ledger=ledger) if state else None
        return replace(adapter, resumed=resumed)
    root = recognise(path) or folder
    own = [each for each in automodel_folders(path) if (each / "config.json").is_file()]
    if own and (own[0] / _AS_TRAINED).is_file():
        config: Config = request.resolve(read_json(own[0] / _AS_TRAINED), ledger.remarks)
    else:
        config = config_near([*own, *([folder] if save else []), root, root.parent], request, ledger)
    stored = dict(ledger.tensors)

    def read_nested(ledger: Ledger, by_name: bool) -> Model:
        unnest(ledger)
        return read_hf_names(ledger, config, by_name)

    model = read_nested(ledger, request.by_name)
    return (
        with_state(model, stored, state, partial(read_nested, by_name=not model.structure), ledger)
        if state
        else model
    )


def _state(folder: Location, dcp: Dcp | None, ledger: Ledger) -> Training:
    if folder.name == TRAINER_MODEL:
        beside = folder.parent / TRAINER_OPTIMIZER
        return with_position(training_in(_state_in(beside, ledger), beside), folder.parent, ledger.remarks)
    if save := automodel.save_at(folder):
        own = _state_in(beside := save / automodel.OPTIMIZER, ledger)
        return with_automodels_schedule(training_in(own, beside), own)
    if dcp is None:
        raise no_state(folder, "it is a distributed checkpoint in safetensors")
    return training_in(dcp, folder)


def _state_in(folder: Location, ledger: Ledger) -> Dcp:
    if not (folder / METADATA).is_file():
        raise no_state(folder.parent, f"there is no {folder.name}/{METADATA}")
    dcp = read_dcp(folder, skip=lambda key: False)
    judge_dcp(dcp, folder, ledger.remarks)
    ledger.thorough_checks += dcp.chunks
    return dcp


def unnest(ledger: Ledger) -> None:
    nests = (*_NESTS, *_BESIDE_AN_AVERAGE)
    while nest := next((n for n in nests if all(key.startswith(f"{n}.") for key in ledger.tensors)), None):
        for key in sorted(ledger.tensors, key=len):
            ledger.replace([key], {key.removeprefix(f"{nest}."): ledger.tensors[key]})
        if not ledger.tensors:
            return
