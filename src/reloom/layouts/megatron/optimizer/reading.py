"""Reads the state as whole tensors, as the buckets of each model-parallel rank, or from distrib_optim.pt."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from reloom.containers.dcp import Dcp
from reloom.containers.torch_file import read_torch_file
from reloom.errors import ReloomError, some
from reloom.layouts.megatron.formats.rank_files import RankFiles
from reloom.layouts.megatron.formats.stacking import unstack
from reloom.layouts.megatron.optimizer.buffers import Buffer, locate
from reloom.layouts.megatron.optimizer.ranks import (
    States,
    by_role,
    in_order,
    parameters_by_rank,
    placement_of,
)
from reloom.layouts.megatron.optimizer.records import (
    MASTER,
    is_quantised,
    optimizer_in,
    with_bridges_settings,
    with_state,
)
from reloom.layouts.megatron.placement.gathering import Rank
from reloom.layouts.megatron.placement.parameters import take_run
from reloom.layouts.megatron.placement.sharding import Ranks
from reloom.layouts.optimizers.attaching import as_roles, require_values_as_stored
from reloom.layouts.optimizers.masters import confirmed_masters
from reloom.layouts.optimizers.records import OWN_MASTER, no_state
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.optimizers import ELEMENTWISE, MUON
from reloom.storage.location import Location
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor

OPTIMIZER_KEY = re.compile(r"(chained_[0-9]+\.)*optimizer\b")

_WHOLE = re.compile(r"(?:chained_[0-9]+\.)*optimizer\.state\.(\w+)\.(.+)")
_BUCKET = re.compile(
    r"(?:chained_([0-9]{1,9})\.)?optimizer\.distributed\.dp_group_idx_([0-9]{1,9})\.gbuf_idx_([0-9]{1,9})\."
    r"dtype_.*\.bucket_idx_([0-9]{1,9})\.(\w+)"
)
_RECORDS = re.compile(r".*\.dp_group_idx_[0-9]+\.optimizer/shard_0_1")
_BUFFERS_FILE = "distrib_optim.pt"


def with_dist_state(
    model: Model,
    dcp: Dcp,
    common: Config,
    args: Config,
    folder: Location,
    ledger: Ledger,
) -> Model:
    state = {key: tensor for key, tensor in dcp.tensors.items() if OPTIMIZER_KEY.match(key)}
    if not state:
        raise no_state(folder, "it has no tensors of the optimizer")
    args = with_bridges_settings(args, folder)
    optimizer_in(args, folder)
    require_values_as_stored(ledger)
    records = [item.open().content for key, item in dcp.objects.items() if _RECORDS.fullmatch(key)]
    if others := [key for key in state if not _WHOLE.fullmatch(key) and not _BUCKET.fullmatch(key)]:
        raise ReloomError(
            f"{folder} has its optimizer's state in a form that reloom does not read: {some(others, 2)}."
        )
    values = _from_whole_tensors(model, dcp.tensors, state, args, folder)
    values[MASTER] = confirmed_masters(
        values.get(MASTER, {}), model.weights, folder, ledger, is_quantised(args)
    )
    if any(map(_BUCKET.fullmatch, state)):  # Muon keeps whole tensors even beside the buckets of Adam.
        elsewhere = {role for of in values.values() for role in of}
        for kind, of in _from_buckets(model, dcp.tensors, state, elsewhere, args, folder, ledger).items():
            values[kind] = values.get(kind, {}) | of
    for key in ("optimizer", "opt_param_scheduler"):
        ledger.remarks.dropped.pop(key, None)
    return with_state(model, values, [common.get("optimizer"), *records], common, args, folder)


def _from_whole_tensors(
    model: Model,
    stored: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    args: Config,
    folder: Location,
) -> dict[str, dict[str, Tensor]]:
    kinds: dict[str, dict[str, Tensor]] = {}
    for found in filter(None, map(_WHOLE.fullmatch, state)):
        kinds.setdefault(found[1].removeprefix("fp32_"), {})[found[2]] = state[found[0]]
    if masters := kinds.pop(OWN_MASTER, None):
        kinds[MASTER] = masters | kinds.get(MASTER, {})
    known = {kind for each in (*ELEMENTWISE, MUON) for kind in each.moments}
    if others := kinds.keys() - known - {MASTER}:
        raise ReloomError(
            f"{folder} keeps {some(sorted(others))} for its parameters, which --optimizer does not carry."
        )
    if any(tensor.dtype not in FLOATS for kind in known & kinds.keys() for tensor in kinds[kind].values()):
        raise ReloomError(f"{folder} has 8-bit moments without their scales.")

    def read(twin: Ledger) -> Model:
        unstack(twin, args)
        return take_run(twin, model.described("megatron"), None, lambda binding: binding.used_roles)

    return {kind: as_roles(model, stored, of, read) for kind, of in kinds.items()}


def _from_buckets(
    model: Model,
    stored: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    elsewhere: Collection[str],
    args: Config,
    folder: Location,
    ledger: Ledger,
) -> dict[str, dict[str, Tensor]]:
    buckets: dict[tuple[int, int], dict[tuple[int, int], dict[str, Tensor]]] = {}
    for found in filter(None, map(_BUCKET.fullmatch, state)):
        chained, group, buffer, bucket = (int(number or 0) for number in found.groups()[:4])
        chained -= bool(elsewhere)  # Muon is the first of the chain.
        buckets.setdefault((chained, group), {}).setdefault((buffer, bucket), {})[found[5]] = state[found[0]]
    placement, parameters = parameters_by_rank(model, stored, args, elsewhere)
    apart = any(chained for chained, _ in buckets)
    experts = {place.name for place in placement.places if apart and place.ep is not None}
    # Which rank's part each optimizer has: the first of all the ranks that have that part.
    owned: dict[tuple[int, int], dict[tuple[int, str], tuple[Rank, Tensor]]] = {}
    for rank in sorted(parameters, key=lambda rank: rank.chunk):
        for name, tensor in parameters[rank].items():
            owner = _optimizer_of(rank, name in experts, placement.ranks)
            owned.setdefault(owner, {}).setdefault((rank.chunk, name), (rank, tensor))
    if buckets.keys() - owned.keys():
        raise ReloomError(
            f"{folder}: the optimizer's buckets are not those of the sharding that the args record."
        )
    states: States = {}
    for owner, held in ((owner, held) for owner, held in owned.items() if owner in buckets):
        names, is_known = in_order(list({name for _, name in held}))
        place = {name: number for number, name in enumerate(names)}
        weights = {key: held[key][1] for key in sorted(held, key=lambda key: (key[0], -place[key[1]]))}
        buffers = [buckets[owner][key] for key in sorted(buckets[owner])]
        where = f"{folder}, group {owner[1]}"
        for key, kinds in locate(buffers, weights, is_known, is_quantised(args), where, ledger).items():
            states.setdefault(held[key][0], {})[key[1]] = kinds
    return by_role(model, placement, states)


def _optimizer_of(rank: Rank, is_expert: bool, ranks: Ranks) -> tuple[int, int]:
    """Tells which of the chained optimizers it is, and the rank's number among those that share one model."""
    if is_expert:
        return 1, rank.tp % ranks.etp + ranks.etp * (rank.ep + ranks.ep * rank.pp)
    return 0, rank.tp + ranks.tp * rank.pp


def with_rank_state(
    model: Model, run: RankFiles, stored: Mapping[str, Tensor], is_local: bool, ledger: Ledger
) -> Model:
    folder, header = run.files[0].file.parent.parent, read_torch_file(run.files[0].file).content
    if not (run.files[0].file.parent / _BUFFERS_FILE).is_file():
        raise no_state(folder, f"of per-rank files, reloom reads only the state in {_BUFFERS_FILE}")
    optimizer_in(run.args, folder)
    require_values_as_stored(ledger)
    states: States = {}
    for file in run.files:
        where = file.file.parent / _BUFFERS_FILE
        saved = read_torch_file(where)
        ledger.thorough_checks += saved.checksums()
        chained = saved.content if isinstance(saved.content, list) else [saved.content]
        for number, buffers in enumerate(chained):
            weights = {
                (chunk, name): tensor
                for chunk, held in sorted(file.chunks.items())
                for name, tensor in reversed(held.items())
                if not name.endswith("expert_bias")
                and (len(chained) == 1 or (".experts." in name) == bool(number))
            }
            found = locate(
                _buffers(buffers, where),
                weights,
                True,
                is_quantised(run.args),
                str(where),
                ledger,
                is_coalesced=True,
            )
            for (chunk, name), kinds in found.items():
                states.setdefault(Rank(file.tp, file.pp, file.ep, chunk), {})[name] = kinds
    values = by_role(model, placement_of(model, stored, run.ranks, is_local), states)
    for key in ("optimizer", "opt_param_scheduler", _BUFFERS_FILE):
        ledger.remarks.dropped.pop(key, None)
    return with_state(model, values, header.get("optimizer"), header, run.args, folder)


def _buffers(saved: Any, file: Location) -> list[Buffer]:
    if saved is None:  # another rank's file has what this optimizer shares with it
        return []
    if not isinstance(saved, dict) or not saved.get("buckets_coalesced"):
        raise ReloomError(
            f"{file} has the separate buckets of Megatron before 2024, which reloom does not read."
        )
    by_dtype = [saved[key] for key in sorted(key for key in saved if type(key) is int)]
    return [b for of in by_dtype if isinstance(of, dict) for b in of.values() if isinstance(b, dict)]
