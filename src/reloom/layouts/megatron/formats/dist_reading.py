"""Reads torch_dist, whose tensors are whole but stacked by layer and by expert."""

import re
from typing import Any

from reloom.containers.dcp import METADATA, Dcp, read_dcp
from reloom.containers.text import read_json
from reloom.containers.torch_file import read_torch_file
from reloom.errors import ReloomError, some
from reloom.families.request import Request
from reloom.layouts.megatron.formats.dtensor_reading import MARK, read_dtensors
from reloom.layouts.megatron.formats.folders import iteration_folder
from reloom.layouts.megatron.formats.stacking import unstack
from reloom.layouts.megatron.optimizer.reading import OPTIMIZER_KEY, with_dist_state
from reloom.layouts.megatron.placement.sharding import recorded_sharding
from reloom.layouts.megatron.reading import args_in, drop_training_state, model_from
from reloom.layouts.megatron.settings.bridge_reading import RUN_CONFIG, bridge_args
from reloom.layouts.one_save import judge_dcp
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.storage.location import Location

_COMMON_STATE = "common_state/shard_0_1"  # from 0.19, in place of common.pt
_TRAINING_STATE = re.compile(r"(chained_\d+\.)?optimizer\b|rng_state\b|rerun_state_machine_state\b")


def read(path: Location, request: Request, ledger: Ledger) -> Model:
    folder = iteration_folder(path)
    names = folder.names()
    if "metadata.json" not in names and METADATA in names and MARK in (folder / METADATA).head(1 << 18):
        return read_dtensors(folder, request, ledger)
    dcp, common = read_stored(folder, request.optimizer, ledger)
    args = args_in(common)
    if not args and (folder / RUN_CONFIG).is_file():
        args = bridge_args(folder / RUN_CONFIG)
        if request.stated("max_position_embeddings") is None and args.get("position_embedding_type") in (
            "rope",
            "yarn",
        ):
            ledger.remarks.note(
                f"{RUN_CONFIG} has the run's seq_length, {args.get('seq_length')}, and not the model's own limit, "
                "so that becomes max_position_embeddings. --config or --set max_position_embeddings=N settles it."
            )
    unstack(ledger, args)
    ledger.remarks.facts |= {"iteration": folder.name, **recorded_sharding(args)}
    model = model_from(args, request, ledger)
    return with_dist_state(model, dcp, common, args, folder, ledger) if request.optimizer else model


def read_stored(folder: Location, optimizer: bool, ledger: Ledger) -> tuple[Dcp, dict[Any, Any]]:
    """Puts the weights in the ledger under their keys. Returns the common state too."""
    _require_torch_dist(folder)

    def skips(key: str) -> bool:
        is_wanted = optimizer and OPTIMIZER_KEY.match(key)
        return "._extra_state" in key or bool(_TRAINING_STATE.match(key) and not is_wanted)

    judge_dcp(dcp := read_dcp(folder, skips), folder, ledger.remarks)
    for state in filter(None, map(_TRAINING_STATE.match, dcp.skipped)):
        ledger.drop(state[0], "training state, not read")
    objects = [key for key in dcp.objects if not OPTIMIZER_KEY.match(key)]
    if unknown := [key for key in objects if key != _COMMON_STATE and ledger.admits(key)]:
        raise ReloomError(f"No rule places these stored objects: {some(unknown)}. --drop GLOB lets them go.")
    ledger.add({key: tensor for key, tensor in dcp.tensors.items() if not OPTIMIZER_KEY.match(key)})
    ledger.thorough_checks += dcp.chunks
    common = _common_state(folder, dcp, ledger)
    drop_training_state(common, ledger)
    return dcp, common


def _require_torch_dist(folder: Location) -> None:
    if not (folder / "metadata.json").is_file():
        raise ReloomError(
            f"{folder} has no metadata.json. Either its save did not finish, or it is a torch_dcp "
            "checkpoint, which reloom does not read."
        )
    backend = read_json(folder / "metadata.json").get("sharded_backend")
    if backend != "torch_dist":
        raise ReloomError(f"{folder} has the backend {backend}; reloom reads only torch_dist.")
    if not (folder / METADATA).is_file():
        raise ReloomError(
            f"{folder / METADATA} is missing. Its name is hidden, so a copy of `*` leaves it behind."
        )


def _common_state(folder: Location, dcp: Dcp, ledger: Ledger) -> dict[Any, Any]:
    if _COMMON_STATE in dcp.objects:
        saved = dcp.objects[_COMMON_STATE].open()
    elif (folder / "common.pt").is_file():
        saved = read_torch_file(folder / "common.pt")
    else:
        return {}
    match saved.content:
        case dict(common) | [dict(common)]:
            return common
    raise ReloomError(f"{folder}: the common state is not a dict.")
