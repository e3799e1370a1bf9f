"""Writes one torch file for each rank."""

from typing import Any

from reloom.containers.torch_file import torch_file_parts
from reloom.errors import ReloomError
from reloom.layouts.base import Options, Written
from reloom.layouts.megatron.formats.folders import tracker_file
from reloom.layouts.megatron.formats.rank_files import RANK_FILE
from reloom.layouts.megatron.formats.rank_identity import global_rank
from reloom.layouts.megatron.placement.gathering import Rank
from reloom.layouts.megatron.placement.names import INNER_LAYER, NEWER_INNER_LAYER
from reloom.layouts.megatron.placement.parameters import Placement
from reloom.layouts.megatron.writing import extra_state_owner, prepare
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import OutputFile


def write(model: Model, options: Options, remarks: Remarks) -> Written:
    target = prepare(model, options, remarks, ckpt_format="torch")
    sharding = target.sharding
    if sharding.tp % sharding.etp:
        raise ReloomError(
            f"Per-rank files cannot hold --etp {sharding.etp} with --tp {sharding.tp}: ranks with different "
            "experts would share a file. Use --to megatron."
        )
    if options.grouped_gemm and target.is_local:
        raise ReloomError(
            "--grouped-gemm writes Transformer Engine's names, so it cannot go with --impl local."
        )
    placement = Placement(target.structure, sharding, target.is_local, is_grouped=bool(options.grouped_gemm))
    states, owners = placement.cut(target.tensors), _extra_state_owners(placement)
    files = []
    for pp in range(sharding.pp):
        for tp, ep in sharding.within_stage():
            models = {
                f"model{chunk if sharding.vpp > 1 else ''}": _saved(
                    states.pop(Rank(tp, pp, ep, chunk)),
                    owners,
                    is_last=(pp + 1) * (chunk + 1) == sharding.pp * sharding.vpp,
                )
                for chunk in range(sharding.vpp)
            }
            name = f"{target.consumer.folder}/{sharding.folder(tp, pp, ep)}/{RANK_FILE}"
            files.append(
                OutputFile(
                    name, torch_file_parts(target.header(**global_rank(sharding, tp, pp, ep)) | models)
                )
            )
    roles = {binding.name: binding.used_roles for binding in placement.bindings}
    return Written(target.model, [*files, tracker_file(target.consumer.tracked)], roles, target.flags)


def _extra_state_owners(placement: Placement) -> dict[str, str]:
    owners = {
        place.name: extra_state_owner(place.name, place.binding, placement.is_local)
        for place in placement.places
    }
    return {name: f"{owner}._extra_state" for name, owner in owners.items() if owner}


def _saved(state: dict[str, Tensor], owners: dict[str, str], is_last: bool) -> dict[str, Any]:
    saved: dict[str, Any] = {}
    for name, tensor in state.items():
        saved[name] = tensor
        if name in owners:
            saved[owners[name]] = None
    if is_last:
        saved["output_layer._extra_state"] = None
    # Megatron renamed the module and passes over a name that it does not know, so each release finds its own.
    return saved | {
        name.replace(INNER_LAYER, NEWER_INNER_LAYER): saved[name] for name in saved if INNER_LAYER in name
    }
