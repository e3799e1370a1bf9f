"""Joins per-rank files into whole tensors, with layers and experts numbered across all ranks."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from reloom.errors import ReloomError
from reloom.families.settings import Settings
from reloom.layouts.megatron.folders import iteration_folder
from reloom.layouts.megatron.names import EXPERTS, Cut, cut_of
from reloom.layouts.megatron.precore import core_name, in_head_order, is_precore
from reloom.layouts.megatron.rank_files import RankFile, RankFiles, open_rank_files
from reloom.layouts.megatron.reading import given_model, model_from
from reloom.layouts.megatron.sharding import recorded_sharding
from reloom.model.config import MAX_EXPERTS, Config, setting
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.storage.location import Location
from reloom.tensor.checks import Duplicate
from reloom.tensor.lazy import Tensor, concat

_LAYER = re.compile(r"((?:decoder|encoder)\.layers\.)([0-9]{1,9})(\..*)", re.DOTALL)
_SEQUENTIAL_EXPERT = re.compile(rf"(.*\.{re.escape(EXPERTS)})([0-9]{{1,9}})(\..*)", re.DOTALL)
_GROUPED_EXPERT = re.compile(r"(.*\.)mlp\.experts\.(linear_fc[12]\.(?:weight|bias))([0-9]{1,9})", re.DOTALL)
_OLD_GROUPED_EXPERTS = re.compile(r"(.*\.)mlp\.experts\.weight([12])", re.DOTALL)


@dataclass(frozen=True)
class _Sizes:
    """What joining needs to know before the architecture is settled."""

    heads: int
    experts: int
    gated: bool


@dataclass
class _Shards:
    count: int
    found: dict[int, tuple[Location, Tensor]] = field(default_factory=dict)


def read(path: Location, settings: Settings, ledger: Ledger) -> Model:
    folder = iteration_folder(path)
    run = open_rank_files(folder, ledger)
    sizes = _sizes(run.args, settings)
    gathered: dict[str, _Shards] = {}
    for rank, name, tensor in _globally_named(run, sizes):
        count = run.ranks.etp if EXPERTS in name else run.ranks.tp
        shards = gathered.setdefault(name, _Shards(count))
        _keep(ledger, name, shards, rank.tp % count, rank.file, tensor)
    is_local = not any(".layer_norm_" in name for name in gathered)
    ledger.add(
        {name: _joined(ledger, name, shards, sizes.gated, is_local) for name, shards in gathered.items()}
    )
    ledger.facts |= {"iteration": folder.name, **recorded_sharding(run.args)}
    ledger.facts["names"] = "local" if is_local else "transformer_engine"
    return model_from(run.args, settings, ledger)


def _sizes(args: Config, settings: Settings) -> _Sizes:
    if not args:
        arch, _, _ = given_model(settings, Ledger())
        return _Sizes(arch.heads, arch.experts, arch.gated)
    return _Sizes(
        heads=setting(args, "num_attention_heads", int, 1),
        experts=setting(args, "num_experts", int, 0),
        gated=setting(args, "swiglu", bool, False),
    )


def _globally_named(run: RankFiles, sizes: _Sizes) -> Iterator[tuple[RankFile, str, Tensor]]:
    is_bert = any(
        name.startswith("lm_head.") for rank in run.files for s in rank.chunks.values() for name in s
    )
    stages: dict[tuple[int, int], list[RankFile]] = {}
    for rank in run.files:
        for chunk in rank.chunks:
            stages.setdefault((chunk, rank.pp), []).append(rank)
    first_layer, experts_per_rank = 0, sizes.experts // run.ranks.ep
    for (chunk, _), ranks in sorted(stages.items()):  # chunk 0 of every stage comes before chunk 1 of any
        layers = 0
        for rank in ranks:
            state = rank.chunks[chunk]
            tensors = _from_precore(state, run, sizes, is_bert) if is_precore(state) else state.items()
            for name, tensor in (pair for item in tensors for pair in _ungrouped(*item, experts_per_rank)):
                if layer := _LAYER.fullmatch(name):
                    layers = max(layers, int(layer[2]) + 1)
                    name = f"{layer[1]}{first_layer + int(layer[2])}{layer[3]}"
                if expert := _SEQUENTIAL_EXPERT.fullmatch(name):
                    if int(expert[2]) >= experts_per_rank:
                        raise ReloomError(
                            f"{rank.file} has {name}, but a rank has {experts_per_rank} experts."
                        )
                    name = f"{expert[1]}{rank.ep * experts_per_rank + int(expert[2])}{expert[3]}"
                yield rank, name.replace(".mtp_model_layer.", ".transformer_layer."), tensor  # as of 0.19
        first_layer += layers


def _from_precore(
    state: dict[str, Tensor], run: RankFiles, sizes: _Sizes, is_bert: bool
) -> list[tuple[str, Tensor]]:
    return [
        (
            core_name(name, "encoder" if is_bert else "decoder"),
            in_head_order(name, t, run.version, sizes.heads // run.ranks.tp)
            if "query_key_value" in name
            else t,
        )
        for name, t in state.items()
    ]


def _ungrouped(name: str, tensor: Tensor, experts: int) -> Iterator[tuple[str, Tensor]]:
    """The tensor under the names of sequential experts, if it is one of grouped experts."""
    if grouped := _GROUPED_EXPERT.fullmatch(name):
        yield f"{grouped[1]}{EXPERTS}{grouped[3]}.{grouped[2]}", tensor
    elif old := _OLD_GROUPED_EXPERTS.fullmatch(name):
        # Its declared shape misleads: in memory it is one [in, out] matrix after another.
        axis = 1 if old[2] == "1" else 0
        if len(tensor.shape) != 2 or not 0 < experts <= MAX_EXPERTS or tensor.shape[axis] % experts:
            raise ReloomError(
                f"{name} has the shape {list(tensor.shape)}, which is not one of {experts} experts."
            )
        rows, columns = tensor.shape
        each = (rows, columns // experts) if axis else (rows // experts, columns)
        for number, matrix in enumerate(tensor.reshape((experts, *each)).unstack()):
            yield f"{old[1]}{EXPERTS}{number}.linear_fc{old[2]}.weight", matrix.transpose()
    else:
        yield name, tensor


def _keep(ledger: Ledger, name: str, shards: _Shards, index: int, file: Location, tensor: Tensor) -> None:
    if index in shards.found:
        _expect_copy(ledger, name, shards.found[index], (file, tensor))
    else:
        shards.found[index] = file, tensor


def _expect_copy(
    ledger: Ledger, name: str, first: tuple[Location, Tensor], other: tuple[Location, Tensor]
) -> None:
    complaint = f"{name} should be the same in {first[0]} and {other[0]}, but it differs."
    if first[1].shape != other[1].shape:
        raise ReloomError(complaint)
    ledger.thorough_checks.append(Duplicate(other[1], first[1], complaint))


def _joined(ledger: Ledger, name: str, shards: _Shards, gated: bool, is_local: bool) -> Tensor:
    cut, (first, *others) = cut_of(name), (shards.found[index] for index in sorted(shards.found))
    if cut is None or (cut is Cut.ROWS_IF_LOCAL and not is_local):
        for other in others:
            _expect_copy(ledger, name, first, other)
        return first[1]
    if len(shards.found) != shards.count:
        raise ReloomError(
            f"{name} is in {first[0]}, but in only {len(shards.found)} of its {shards.count} ranks."
        )
    axis, halves = int(cut is Cut.COLUMNS), 2 if gated and cut is Cut.ROWS_OF_EACH_PART else 1
    for file, tensor in (first, *others):
        if (tensor.shape, tensor.dtype) != (first[1].shape, first[1].dtype):
            raise ReloomError(f"{name} has another shape or dtype in {file} than in {first[0]}.")
        if len(tensor.shape) <= axis or tensor.shape[0] % halves:
            raise ReloomError(f"{file}: {name} cannot have the shape {list(tensor.shape)}.")
    parts = [tensor.chunk(halves) for _, tensor in (first, *others)]
    return concat([part[half] for half in range(halves) for part in parts], axis)
