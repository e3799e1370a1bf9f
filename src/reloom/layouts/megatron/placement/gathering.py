"""Lays each parameter's shards end to end, under a name whose layers and experts are numbered across all ranks.

This half of joining needs no structure, so that the tensors can still tell what the model is.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from reloom.errors import ReloomError
from reloom.layouts.megatron.placement.names import INNER_LAYER, NEWER_INNER_LAYER, cut_of
from reloom.layouts.megatron.placement.sharding import Ranks
from reloom.layouts.megatron.providers.renaming import LANGUAGE_MODEL
from reloom.layouts.megatron.tables.base import Cut
from reloom.layouts.megatron.tables.experts import EXPERTS
from reloom.model.structure import MAX_EXPERTS
from reloom.tensor.checks import Duplicate
from reloom.tensor.lazy import Tensor, concat

_LAYER = re.compile(r"((?:decoder|encoder)\.layers\.)([0-9]{1,9})(\..*)", re.DOTALL)
_SEQUENTIAL_EXPERT = re.compile(rf"(.*\.{re.escape(EXPERTS)})([0-9]{{1,9}})(\..*)", re.DOTALL)
_GROUPED_EXPERT = re.compile(r"(.*\.)mlp\.experts\.(linear_fc[12]\.(?:weight|bias))([0-9]{1,9})", re.DOTALL)
_OLD_GROUPED_EXPERTS = re.compile(r"(.*\.)mlp\.experts\.weight([12])", re.DOTALL)


class Rank(NamedTuple):
    """One part of a model."""

    tp: int = 0
    pp: int = 0
    ep: int = 0
    chunk: int = 0  # the virtual stage


States: TypeAlias = Mapping[Rank, Mapping[str, Tensor]]


@dataclass
class Gathered:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    replicas: list[Duplicate] = field(default_factory=list)  # that were passed over, and should be equal
    is_local: bool = True


def cut_axis(cut: Cut | None, is_local: bool) -> int | None:
    is_whole = cut in (None, Cut.WHOLE) or (cut is Cut.ROWS_IF_LOCAL and not is_local)
    return None if is_whole else int(cut is Cut.COLUMNS)


def gathered_name(name: str) -> str:
    """Gives one spelling for a parameter's name, whichever release wrote it and whether or not a vision model wraps
    it."""
    return name.removeprefix(LANGUAGE_MODEL).replace(NEWER_INNER_LAYER, INNER_LAYER)


def gather(states: States, ranks: Ranks, experts: int, where: Callable[[Rank], object] = repr) -> Gathered:
    """`where` names a rank in a message."""
    found: dict[str, list[tuple[Rank, Tensor]]] = {}
    for rank, name, tensor in _globally_named(states, experts // ranks.ep, where):
        found.setdefault(name, []).append((rank, tensor))
    result = Gathered(is_local=not any(".layer_norm_" in name for name in found))
    for name, holders in found.items():
        axis = cut_axis(cut_of(name), result.is_local)
        count = 1 if axis is None else ranks.etp if EXPERTS in name else ranks.tp
        shards: dict[int, tuple[Rank, Tensor]] = {}
        for rank, tensor in holders:
            first_rank, first = shards.setdefault(rank.tp % count, (rank, tensor))
            if tensor is not first:
                complaint = (
                    f"{name} should be the same in {where(first_rank)} and {where(rank)}, but it differs."
                )
                if tensor.shape != first.shape:
                    raise ReloomError(complaint)
                result.replicas.append(Duplicate(tensor, first, complaint))
        result.tensors[name] = (
            holders[0][1] if axis is None else _end_to_end(name, shards, count, axis, where)
        )
    return result


def _end_to_end(
    name: str,
    shards: Mapping[int, tuple[Rank, Tensor]],
    count: int,
    axis: int,
    where: Callable[[Rank], object],
) -> Tensor:
    first_rank, first = shards[min(shards)]
    if len(shards) != count:
        raise ReloomError(
            f"{name} is in {where(first_rank)}, but in only {len(shards)} of its {count} ranks."
        )
    for rank, tensor in shards.values():
        if (tensor.shape, tensor.dtype) != (first.shape, first.dtype):
            raise ReloomError(
                f"{name} has another shape or dtype in {where(rank)} than in {where(first_rank)}."
            )
    if len(first.shape) <= axis:
        raise ReloomError(f"{where(first_rank)}: {name} cannot have the shape {list(first.shape)}.")
    return concat([shards[index][1] for index in range(count)], axis)


def _globally_named(
    states: States, experts_per_rank: int, where: Callable[[Rank], object]
) -> Iterator[tuple[Rank, str, Tensor]]:
    stages: dict[tuple[int, int], list[Rank]] = {}
    for rank in states:
        stages.setdefault((rank.chunk, rank.pp), []).append(rank)
    first_layer = 0
    for _, ranks in sorted(stages.items()):  # chunk 0 of every stage comes before chunk 1 of any
        layers = 0
        for rank in ranks:
            for name, tensor in (
                pair
                for item in states[rank].items()
                for pair in _ungrouped(gathered_name(item[0]), item[1], experts_per_rank)
            ):
                if layer := _LAYER.fullmatch(name):
                    layers = max(layers, int(layer[2]) + 1)
                    name = f"{layer[1]}{first_layer + int(layer[2])}{layer[3]}"
                if expert := _SEQUENTIAL_EXPERT.fullmatch(name):
                    if int(expert[2]) >= experts_per_rank:
                        raise ReloomError(
                            f"{where(rank)} has {name}, but a rank has {experts_per_rank} experts."
                        )
                    name = f"{expert[1]}{rank.ep * experts_per_rank + int(expert[2])}{expert[3]}"
                yield rank, name, tensor
        first_layer += layers


def _ungrouped(name: str, tensor: Tensor, experts: int) -> Iterator[tuple[str, Tensor]]:
    """Gives the tensor under the names of sequential experts, if it is one of grouped experts."""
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
