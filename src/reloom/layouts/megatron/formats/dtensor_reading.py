"""Reads fsdp_dtensor, which Megatron-FSDP saves: the state dict of the live model, whose weights are the masters."""

import re
from collections.abc import Mapping
from typing import Any

from reloom.containers.dcp import Dcp, read_dcp
from reloom.errors import ReloomError, some
from reloom.families.request import Request
from reloom.layouts.megatron.optimizer.records import MASTER, optimizer_in, with_bridges_settings, with_state
from reloom.layouts.megatron.placement.gathering import Rank, gather
from reloom.layouts.megatron.placement.parameters import take_run
from reloom.layouts.megatron.placement.sharding import Ranks, recorded_sharding
from reloom.layouts.megatron.reading import args_in, describes_model, drop_training_state, model_from
from reloom.layouts.megatron.settings.bridge_reading import RUN_CONFIG, bridge_args
from reloom.layouts.one_save import judge_dcp
from reloom.layouts.optimizers.attaching import as_roles, require_values_as_stored
from reloom.layouts.optimizers.records import moments_in, no_state, one_step
from reloom.model.config import Config, setting
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.training import TRAINING_SETTING
from reloom.storage.location import Location
from reloom.tensor.dtypes import BFLOAT16, FLOAT16, DType
from reloom.tensor.lazy import Tensor
from reloom.tensor.weaving import weave

MARK = b"model.module."  # in the first keys of its metadata

_WEIGHT = re.compile(r"model[0-9]*\.")
_WRAPPERS = re.compile(r"^(model\.)?(module\.)*")
_STATE = re.compile(r"optimizer\.(?:[0-9]+\.)?(state|param_to_group_meta)\.(.+)\.(\w+)")
_GATE = re.compile(r"(.*\.linear_fc1\.(?:weight|bias)[0-9]*)_w")
_SCHEDULER = "opt_param_scheduler."


def read_dtensors(folder: Location, request: Request, ledger: Ledger) -> Model:
    def skips(key: str) -> bool:
        is_wanted = request.optimizer and key.startswith(("optimizer.", _SCHEDULER, "iteration"))
        return "._extra_state" in key or not (key == "args" or _WEIGHT.match(key) or is_wanted)

    judge_dcp(dcp := read_dcp(folder, skips), folder, ledger.remarks)
    drop_training_state(dict.fromkeys(key.partition(".")[0] for key in dcp.skipped), ledger)
    if unknown := [key for key in dcp.objects if _WEIGHT.match(key) and ledger.admits(key)]:
        raise ReloomError(f"No rule places these stored objects: {some(unknown)}. --drop GLOB lets them go.")
    args = _args(folder, dcp)
    tp = setting(args, "tensor_model_parallel_size", int, 1)
    ranks = Ranks(tp, 1, 1, setting(args, "expert_tensor_parallel_size", int, tp))
    stored = _as_gathered({key: t for key, t in dcp.tensors.items() if _WEIGHT.match(key)}, args, ranks)
    ledger.add(stored)
    ledger.thorough_checks += dcp.chunks
    ledger.remarks.facts |= {"iteration": folder.name, "format": "fsdp_dtensor", **recorded_sharding(args)}
    model = model_from(args, request, ledger, ranks)
    if not request.optimizer:
        return model
    require_values_as_stored(ledger)
    ep = setting(args, "expert_model_parallel_size", int, 1)
    if ep > 1 and args.get("world_size") == ep * ranks.etp:
        ledger.remarks.differ(
            TRAINING_SETTING,
            f"No two ranks shared an expert, so Megatron-FSDP 0.21 left the experts' gradients {ep} times as large as "
            "other trainers have them. With these moments, the experts take smaller steps for a while.",
        )
    return _with_moments(model, stored, dcp, args, ranks, folder)


def _args(folder: Location, dcp: Dcp) -> Config:
    args = args_in({"args": dcp.objects["args"].open().content}) if "args" in dcp.objects else {}
    if not args and (folder / RUN_CONFIG).is_file():
        args = bridge_args(folder / RUN_CONFIG)
    if not describes_model(args):
        raise ReloomError(
            f"{folder} has neither args nor a {RUN_CONFIG}, and the order of its rows depends on the run's sharding."
        )
    if setting(args, "pipeline_model_parallel_size", int, 1) > 1:
        raise ReloomError(
            f"{folder} was saved with pipeline stages. fsdp_dtensor numbers the layers of each stage from 0, "
            "so they have overwritten each other."
        )
    if interleaved := [name for name in args if name.endswith("glu_interleave_size") and args[name]]:
        raise ReloomError(f"{folder} has {some(interleaved)}, which reloom does not undo in fsdp_dtensor.")
    return args


def _as_gathered(tensors: Mapping[str, Tensor], args: Config, ranks: Ranks) -> dict[str, Tensor]:
    """Each tensor has its ranks' shards end to end, but for SwiGLU's first layer, which is saved as two halves."""
    found = {_WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}
    if len(found) != len(tensors):
        raise ReloomError(f"The checkpoint holds a tensor twice, among {some(tensors)}.")
    for gate in list(filter(None, map(_GATE.fullmatch, found))):
        name, turns = gate[1], ranks.etp if ".experts." in gate[1] else ranks.tp
        halves = [found.pop(key) for key in (f"{name}_w", f"{name}_v") if key in found]
        is_pair = len(halves) == 2 and len({(half.shape, half.dtype) for half in halves}) == 1
        if name in found or not is_pair or not halves[0].shape or turns < 1 or halves[0].shape[0] % turns:
            raise ReloomError(f"{name}_w and {name}_v are not the halves of one tensor on {turns} ranks.")
        found[name] = weave(halves, turns)
    return gather({Rank(): found}, Ranks(1, 1, 1, 1), setting(args, "num_experts", int, 0)).tensors


def _with_moments(
    model: Model, stored: Mapping[str, Tensor], dcp: Dcp, args: Config, ranks: Ranks, folder: Location
) -> Model:
    def value(key: str) -> Any:
        return dcp.tensors[key] if key in dcp.tensors else dcp.objects[key].open().content

    records: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_to_group_meta": {}}
    for found in filter(None, map(_STATE.fullmatch, (*dcp.tensors, *dcp.objects))):
        records[found[1]].setdefault(found[2], {})[found[3]] = value(found[0])
    states, groups = records["state"], list(records["param_to_group_meta"].values())
    if not states:
        raise no_state(folder, "it has no tensors of the optimizer")
    args = with_bridges_settings(args, folder)
    optimizer_in(args, folder)
    kinds = {kind: None for name, state in states.items() for kind in moments_in(name, state, folder)}

    def read(twin: Ledger) -> Model:
        return take_run(twin, model.described("megatron"), ranks, lambda binding: binding.used_roles)

    values: dict[str, Mapping[str, Tensor]] = {MASTER: model.weights}
    for kind in kinds:
        moments = _as_gathered(
            {name: state[kind] for name, state in states.items() if kind in state}, args, ranks
        )
        if strays := moments.keys() - stored.keys():
            raise ReloomError(f"The optimizer has state for {some(sorted(strays))}, which the model lacks.")
        values[kind] = as_roles(model, stored, moments, read)
    steps = [record["step"] for record in (*states.values(), *groups) if "step" in record]
    scheduler = {
        key.removeprefix(_SCHEDULER): value(key) for key in dcp.objects if key.startswith(_SCHEDULER)
    }
    header = {"opt_param_scheduler": scheduler, **{k: value(k) for k in dcp.objects.keys() & {"iteration"}}}
    saved = {"param_groups": groups, "state": {"common_step": one_step(steps, folder) if steps else None}}
    return with_state(model, values, saved, header, args, folder, working_dtype=_working_dtype(args))


def _working_dtype(args: Config) -> DType | None:
    return BFLOAT16 if args.get("bf16") else FLOAT16 if args.get("fp16") else None
