"""Writes torch_dist: whole tensors, stacked by layer and by expert, in one chunk for each rank's part."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from reloom.containers.dcp_writing import Chunked, dcp_files
from reloom.containers.text import json_bytes
from reloom.containers.torch_file import torch_file_parts
from reloom.layouts.base import Options, Written
from reloom.layouts.megatron.formats.folders import tracker_file
from reloom.layouts.megatron.formats.stacking import stacked_key, stacks_layers
from reloom.layouts.megatron.optimizer.writing import state_for, working_copy
from reloom.layouts.megatron.placement.names import schema
from reloom.layouts.megatron.placement.parameters import Placement
from reloom.layouts.megatron.settings.args import tables_for
from reloom.layouts.megatron.settings.bridge_reading import RUN_CONFIG
from reloom.layouts.megatron.settings.bridge_writing import run_config
from reloom.layouts.megatron.writing import Target, extra_state_owner, prepare
from reloom.layouts.shards import DEFAULT_SHARD_BYTES
from reloom.model.model import Model
from reloom.model.packing import Binding
from reloom.model.remarks import Remarks
from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.output import OutputFile

BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
NO_STATE = [None]


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    working = working_copy(model)
    target = prepare(working, options, remarks, ckpt_format="torch_dist", resumes=bool(model.training))
    state = state_for(model, working, target, options, remarks) if model.training else None
    structure, with_layers = target.structure, stacks_layers(target.args)
    if structure.tied and structure["prediction_layers"] and target.sharding.pp > 1:
        remarks.note(
            "Tied embeddings with prediction layers and --pp above 1 need a later Megatron than 0.16."
        )
    placement = Placement(structure, target.sharding, target.is_local, is_dist=True)
    tensors: dict[str, Chunked] = {}
    roles: dict[str, list[str]] = {}
    objects = {"output_layer._extra_state/shard_0_1": NO_STATE} if structure.kind != "decoder" else {}
    core = next((table.core for table in tables_for(structure) if table.core), "core_attention")
    kinds = {"": target.tensors, **(state.tensors if state else {})}
    for binding, is_local in _bindings(placement):
        key, place, counts = stacked_key(binding, structure, with_layers)
        for start, values in kinds.items():
            if binding.roles[0] in values or binding.slots[0].unused:
                if start + key not in tensors:
                    tensors[start + key] = Chunked((*counts, *binding.shape), [])
                tiles = placement.tiles(binding, values)
                tensors[start + key].chunks += [(place + at, t) for shard in tiles for at, t in shard]
        roles.setdefault(key, []).extend(binding.used_roles)
        if owner := extra_state_owner(key, binding, is_local):
            objects[extra_state(owner, place, counts)] = NO_STATE
        if key.endswith(
            "self_attention.linear_proj.weight"
        ):  # asked for with sinks, and by Megatron before 0.15
            objects[extra_state(key.replace("linear_proj.weight", core), place, counts)] = NO_STATE
    folder = f"iter_{state.iteration:07d}" if state else target.consumer.folder
    files = [
        OutputFile(f"{folder}/common.pt", torch_file_parts(state.header if state else target.header())),
        *dcp_files(folder, tensors, objects, options.max_shard_size or _file_bytes(target)),
        OutputFile(f"{folder}/metadata.json", [json_bytes(BACKENDS)], makes_loadable=True),
        tracker_file(str(state.iteration) if state else target.consumer.tracked),
    ]
    if target.consumer.has_run_config:
        settings = run_config(target.args, (target.model.dtype or FLOAT32).name, state is not None)
        files.insert(0, OutputFile(f"{folder}/{RUN_CONFIG}", [settings]))
    return Written((state or target).model, files, roles, (state or target).flags)


def _file_bytes(target: Target) -> int:
    """It is small enough for a few files, since each takes only one write at a time."""
    return min(DEFAULT_SHARD_BYTES, max(64 << 20, sum(t.nbytes for t in target.tensors.values()) // 4))


def _bindings(placement: Placement) -> Iterator[tuple[Binding, bool]]:
    """Each norm gets the names of both specs, where those differ, so that either spec loads it."""
    structure = placement.structure
    # Transformer Engine first: it asks for more _extra_state entries.
    engine, local = (schema(structure, is_local, is_dist=True) for is_local in (False, True))
    bindings = engine.bind(structure, "megatron")
    yield from ((binding, False) for binding in bindings)
    if not any(table.needs_engine for table in tables_for(structure)):
        by_rule = {
            id(own): other
            for own, other in zip(engine.rules, local.rules, strict=True)
            if own.name != other.name
        }
        yield from ((replace(b, rule=by_rule[id(b.rule)]), True) for b in bindings if id(b.rule) in by_rule)


def extra_state(module: str, place: Shape, counts: Shape) -> str:
    return f"{module}._extra_state/shard_{_dotted(place or (0,))}_{_dotted(counts or (1,))}"


@lru_cache(maxsize=1024)
def _dotted(numbers: Shape) -> str:
    return ".".join(map(str, numbers))
