"""Where each value lies on Megatron's ranks. It both cuts and joins, and never changes a value.

So it moves any tensors that have the shapes of the model's roles: weights, master weights, or Adam's moments.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from reloom.errors import ReloomError
from reloom.families.placing import take_tensors
from reloom.layouts.megatron.placement.gathering import Rank, States, cut_axis, gather, gathered_name
from reloom.layouts.megatron.placement.names import OUTPUT_LAYER, WORD_EMBEDDINGS, renaming_in, schema
from reloom.layouts.megatron.placement.sharding import Ranks, Sharding
from reloom.layouts.megatron.providers import namer_of
from reloom.layouts.megatron.providers.renaming import Renaming
from reloom.layouts.megatron.tables.base import Cut
from reloom.layouts.megatron.tables.experts import EXPERTS
from reloom.model.blocks.mamba2 import Mamba2
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.packing import Binding
from reloom.model.structure import Structure
from reloom.model.vision import VISION
from reloom.tensor.lazy import Tensor, Tile, concat


@dataclass(slots=True)
class Place:
    """One parameter, on the tensor-parallel ranks that share it."""

    binding: Binding
    name: str  # on those ranks, where layers and experts are numbered from 0
    stage: int  # in the model's order: chunk 0 of every pipeline rank, then chunk 1
    ep: int | None = None  # None if every expert rank has it
    is_copy: bool = False  # of the embedding, on a later stage


@dataclass(frozen=True)
class Placement:
    structure: Structure  # with the vocabulary as it is stored, padding included
    ranks: Ranks  # cutting for ranks needs a Sharding, which says which layers each stage has
    is_local: bool = False
    is_dist: bool = False
    is_grouped: bool = False  # all of a rank's experts are one module
    renaming: Renaming | None = None  # By default, it is that of the provider that builds the model.

    @cached_property
    def _renaming(self) -> Renaming:
        return self.renaming or namer_of(self.structure).renaming

    @cached_property
    def bindings(self) -> list[Binding]:
        names = schema(self.structure, self.is_local, self.is_dist, self._renaming)
        return names.bind(self.structure, "megatron")

    def cut(
        self, tensors: Mapping[str, Tensor], ranks: Iterable[Rank] | None = None
    ) -> dict[Rank, dict[str, Tensor]]:
        """Gives the parameters of each of `ranks`, or of all, from tensors by role."""
        states: dict[Rank, dict[str, Tensor]] = {
            rank: {} for rank in (self.all_ranks() if ranks is None else ranks)
        }
        holders: dict[tuple[int, int | None], list[Rank]] = {}
        for rank in states:
            for ep in (None, rank.ep):
                holders.setdefault((rank.chunk * self.ranks.pp + rank.pp, ep), []).append(rank)
        cut: dict[int, list[Tensor]] = {}  # a copy is the same object, and so is stored once
        for place in self.places:
            for rank in holders.get((place.stage, place.ep), ()):
                if id(place.binding) not in cut:
                    cut[id(place.binding)] = self.shards(place.binding, tensors)
                shards = cut[id(place.binding)]
                states[rank][place.name] = shards[rank.tp % len(shards)]
        return states

    def join(self, states: States) -> dict[str, Tensor]:
        """Undoes `cut`. A role that no rank has is left out."""
        gathered = gather(states, self.ranks, self.structure["experts"]).tensors
        spelt = ((binding, gathered_name(name)) for binding in self.bindings for name in binding.spellings)
        found = ((binding, name) for binding, name in spelt if name in gathered)
        return {
            role: t for binding, name in found for role, t in self.unpack(binding, gathered[name]).items()
        }

    def unpack(self, binding: Binding, gathered: Tensor) -> dict[str, Tensor]:
        """Gives the roles in a tensor whose shards lie end to end."""
        if binding.rule.cut is Cut.ROWS_OF_EACH_PART and len(binding.roles) > 1 and not self.is_dist:
            binding = replace(binding, turns=self._shard_count(binding))
            if any(slot.shape[0] % binding.turns for slot in binding.slots):
                raise ReloomError(f"{binding.name} cannot have been cut between {binding.turns} ranks.")
        return binding.unpack(gathered)

    def shards(self, binding: Binding, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Gives one for each rank that has a part of the tensor; just one if each has all of it."""
        return [concat([piece for _, piece in tiles]) for tiles in self.tiles(binding, tensors)]

    def tiles(self, binding: Binding, tensors: Mapping[str, Tensor]) -> list[list[Tile]]:
        """Gives the pieces of each shard, and where they start in the tensor that one rank alone would have."""
        axis, count = self.axis(binding), self._shard_count(binding)
        origin = (0,) * len(binding.slots[0].shape)
        if axis is None or count == 1:
            return [[(origin, binding.pack(tensors))]]
        by_part = binding.rule.cut is Cut.ROWS_OF_EACH_PART
        tiles: list[list[Tile]] = [[] for _ in range(count)]
        start = 0
        for part in binding.parts(tensors) if by_part else [binding.pack(tensors)]:
            if part.shape[axis] % count:
                flag, unit = "--tp" if binding.expert is None else "--etp", "columns" if axis else "rows"
                raise ReloomError(
                    f"{flag} {count} does not divide the {part.shape[axis]} {unit} of {binding.name}."
                )
            for shard, piece in zip(tiles, part.chunk(count, axis), strict=True):
                shard.append(((0, start) if axis else (start, *origin[1:]), piece))
                start += piece.shape[axis]
        return tiles

    def axis(self, binding: Binding) -> int | None:
        """Gives the axis along which the tensor is cut, or None if every rank has all of it."""
        axis = cut_axis(binding.rule.cut, self.is_local)
        return None if axis == len(binding.slots[0].shape) else axis

    def _shard_count(self, binding: Binding) -> int:
        return self.ranks.tp if binding.expert is None else self.ranks.etp

    def all_ranks(self) -> list[Rank]:
        sharding = self._sharding
        stages = [(pp, chunk) for pp in range(sharding.pp) for chunk in range(sharding.vpp)]
        return [Rank(tp, pp, ep, chunk) for pp, chunk in stages for tp, ep in sharding.within_stage()]

    @property
    def _sharding(self) -> Sharding:
        assert isinstance(self.ranks, Sharding)
        return self.ranks

    @cached_property
    def places(self) -> list[Place]:
        first_layers = self._sharding.first_layers
        places = [self._place(binding, first_layers) for binding in self.bindings]
        return places + list(self._copies(places))

    def _place(self, binding: Binding, first_layers: list[int]) -> Place:
        layers, role, numbers = self.structure["layers"], binding.roles[0], list(binding.numbers)
        if binding.layer is not None and binding.layer < layers:
            stage = bisect_right(first_layers, binding.layer) - 1
            numbers[0] -= first_layers[stage] * self._renaming.layers_for_each
        elif role.startswith("final_norm") and self.structure["prediction_layers"]:
            stage = bisect_right(first_layers, layers - 1) - 1  # it then stays with the last ordinary layer
        else:
            stage = 0 if role.startswith(("embedding.", VISION)) else len(first_layers) - 1
        if binding.expert is None:
            return Place(binding, binding.rule.name.format(*numbers) + binding.suffix, stage)
        ep, numbers[1] = divmod(binding.expert, self.structure["experts"] // self.ranks.ep)
        name = binding.rule.name + binding.suffix
        if self.is_grouped or self._is_hybrid:
            name = name.replace(EXPERTS + "{}.", "mlp.experts.") + "{}"
        return Place(binding, name.format(*numbers), stage, ep)

    @cached_property
    def _is_hybrid(self) -> bool:
        """Megatron's hybrid model groups its experts whatever its flags say."""
        return self._renaming.layers_for_each > 1 or self.structure.has(Mamba2)

    def _copies(self, places: list[Place]) -> Iterator[Place]:
        if self.ranks.pp > 1:
            words, last = places[0].binding, len(self._sharding.stage_layers) - 1
            prefix = self._renaming.prefix
            if self.structure.tied and "lm_head" in self.structure.parts:
                yield Place(words, prefix + OUTPUT_LAYER, last, is_copy=True)
            if self.structure["prediction_layers"]:
                yield Place(words, prefix + WORD_EMBEDDINGS, last, is_copy=True)


def take_run(
    ledger: Ledger, structure: Structure, ranks: Ranks | None, is_wanted: Callable[[Binding], object]
) -> Model:
    """`ranks` are those whose shards lie end to end in the ledger's tensors, and None for torch_dist."""
    renaming = renaming_in(ledger.tensors, structure)
    placement = Placement(structure, ranks or Ranks(1, 1, 1, 1), True, ranks is None, renaming=renaming)
    seconds = renaming.second_names.values()  # `model_from` has dropped them as copies.
    bindings = [each for each in placement.bindings if is_wanted(each) and each.rule.name not in seconds]
    return take_tensors(ledger, bindings, structure, padded_vocabulary=True, unpack=placement.unpack)
