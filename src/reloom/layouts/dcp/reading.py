"""Reads a transformers model from a distributed checkpoint, however the training script nested it."""

from dataclasses import replace

from reloom.containers.dcp import METADATA, read_dcp
from reloom.containers.dcp_safetensors import SHARD, read_sharded_safetensors
from reloom.containers.text import read_json
from reloom.errors import ReloomError
from reloom.families.hf_names import read_hf_names
from reloom.families.name_checks import stop_at_adapter
from reloom.families.request import Settings
from reloom.layouts.dcp.folders import TRAINER_MODEL, TRAINER_OPTIMIZER, recognise, weights_folder
from reloom.layouts.dcp.keys import read_keys, training_in, under_keys
from reloom.layouts.optimizers.adam import no_state
from reloom.layouts.optimizers.attaching import with_state
from reloom.layouts.optimizers.trainer import with_position
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.training import Training
from reloom.storage.location import Location

_NESTS = ("app", "state", "checkpoint", "state_dict", "model_state_dict", "model_state", "module", "model")


def read(path: Location, settings: Settings, ledger: Ledger) -> Model:
    folder, state = weights_folder(path), None
    if not (folder / METADATA).is_file() and any(map(SHARD.fullmatch, folder.names())):
        ledger.add(read_sharded_safetensors(folder))
        if ledger.optimizer:
            raise no_state(folder, "it is a distributed checkpoint in safetensors")
    else:
        dcp = read_keys(folder, ledger)
        if ledger.optimizer:
            state = (
                _trainer_state(folder, ledger) if folder.name == TRAINER_MODEL else training_in(dcp, folder)
            )
            state = under_keys(state, dcp.tensors, folder)
    if not ledger.tensors:
        raise ReloomError(f"{folder} holds no weights.")
    root = recognise(path) or folder
    stored, config = dict(ledger.tensors), config_near([root, root.parent], settings, ledger)

    def read_nested(ledger: Ledger) -> Model:
        unnest(ledger)
        return read_hf_names(ledger, config)

    model = read_nested(ledger)
    return with_state(model, stored, state, read_nested, ledger) if state else model


def config_near(folders: list[Location], settings: Settings, ledger: Ledger) -> Config:
    """From the first of `folders` that has one. The user's own takes the place of any but the first folder's."""
    stop_at_adapter(ledger)
    files = [folder / "config.json" for folder in (folders[:1] if settings.given else folders)]
    file = next((file for file in files if file.is_file()), None)
    if file is None and not settings.stated("model_type"):
        raise ReloomError(
            f"{files[0]} is missing, as FSDP saves none. Name the model's config with --config."
        )
    if file is None:
        return settings.resolve({}, ledger)
    if file != files[0]:
        ledger.warnings.append(f"The checkpoint has no config, so {file} is read. --config names another.")
    return replace(settings, saved={}).resolve(read_json(file), ledger)


def _trainer_state(folder: Location, ledger: Ledger) -> Training:
    beside = folder.parent / TRAINER_OPTIMIZER
    if not (beside / METADATA).is_file():
        raise no_state(folder.parent, f"there is no {TRAINER_OPTIMIZER}/{METADATA}")
    dcp = read_dcp(beside, skip=lambda key: False)
    ledger.thorough_checks += dcp.chunks
    return with_position(training_in(dcp, beside), folder.parent)


def unnest(ledger: Ledger) -> None:
    while nest := next((n for n in _NESTS if all(key.startswith(f"{n}.") for key in ledger.tensors)), None):
        for key in sorted(ledger.tensors, key=len):
            ledger.replace([key], {key.removeprefix(f"{nest}."): ledger.tensors[key]})
        if not ledger.tensors:
            return
