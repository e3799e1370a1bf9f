"""Fills a live Megatron model from a checkpoint of any layout. Each rank reads its own part."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from reloom.compare.source_checks import Integrity
from reloom.errors import ReloomError, some
from reloom.layouts.megatron.placement.gathering import Rank
from reloom.layouts.megatron.placement.names import INNER_LAYER, NEWER_INNER_LAYER
from reloom.layouts.megatron.placement.parameters import Placement
from reloom.layouts.megatron.placement.sharding import Sharding
from reloom.layouts.megatron.providers import namer_of
from reloom.layouts.megatron.settings.args import has_centred_norms
from reloom.layouts.megatron.settings.caveats import judge_entry
from reloom.live.copying import Filling, copy_into, fitted
from reloom.live.megatron.adapters import ADAPTER
from reloom.live.megatron.chunks import MegatronPart
from reloom.live.megatron.wide_norms import with_cut_norms
from reloom.live.placeholders import taken_stock
from reloom.live.settling import settled
from reloom.model.differences import describe_losses, differences
from reloom.model.model import Model
from reloom.model.offsets import norm_scales, recentred
from reloom.model.roles import VOCABULARY_ROLES
from reloom.model.structure import Structure
from reloom.tensor.lazy import Tensor


def fill(part: MegatronPart, open_it: Callable[[], Model], accept: Collection[str]) -> Filling:
    """A refusal that the plan shows comes before any rank is changed."""
    values: Mapping[Any, torch.Tensor] = taken_stock(part)[0]
    live = {key: each for key, each in values.items() if ADAPTER not in key[1]}
    layers = _layers(part)
    is_local = not any(part.world.from_every_rank(any(".layer_norm_" in name for _, name in live)))
    with part.world.agreeing():
        model = open_it()
        structure = _as_built(model, part)
        judge_entry(structure, model.remarks)
        model = settled(model, accept)
        model = recentred(model, norm_scales(model) if has_centred_norms(part.args()) else ())
        is_grouped = any(".experts.linear_fc" in name for _, name in live)
        placement = _placement(part, structure, layers, is_local, is_grouped)
        copies = {
            key: fitted(key[1], tensor, live[key])
            for key, tensor in _cut(model, placement, part, live).items()
        }
        if part.world.rank == 0:
            Integrity(model.source).before()
    with part.world.agreeing():
        for key, tensor in copies.items():
            copy_into(tensor, live[key])
        model.source.require_unchanged()
    unused = (name for role in model.weights if role not in structure.slots for name in model.origins[role])
    left = [key[1] for key in values if key not in live]
    return Filling([name for _, name in copies], left, list(dict.fromkeys(unused)))


def _layers(part: MegatronPart) -> tuple[int, ...]:
    """Gives those of each stage, in the model's order. T5 has one stage, and its encoder stands for it."""
    own = {
        (number, part.stage): len((getattr(text, "encoder", None) or text.decoder).layers)
        for number, text in enumerate(part.texts)
    }
    layers = {stage: count for counts in part.world.from_every_rank(own) for stage, count in counts.items()}
    return tuple(layers[stage] for stage in sorted(layers))


def _placement(
    part: MegatronPart, structure: Structure, layers: tuple[int, ...], is_local: bool, is_grouped: bool
) -> Placement:
    each = sum(layers) // structure["layers"]  # a hybrid may have two for each of the model's
    if any(count % each for count in layers):
        raise ReloomError(
            "A pipeline stage of the live model ends between a layer's mixer and its feed-forward block."
        )
    counts = tuple(count // each for count in layers)
    sharding = Sharding(**vars(part.ranks), vpp=len(part.chunks), stage_layers=counts)
    renaming = namer_of(structure).renaming
    if each > 1:
        renaming = replace(renaming, layers_for_each=each)
    return Placement(structure, sharding, is_local, is_grouped=is_grouped, renaming=renaming)


def _as_built(model: Model, part: MegatronPart) -> Structure:
    """Gives the source's structure, with the live model's padding, and without prediction layers that it leaves out."""
    stored, rows = model.described("a live Megatron model"), part.texts[0].vocab_size
    live = part.structure(min(rows, stored["vocab_size"])).changed(parts=frozenset(["lm_head"]))
    if part.kind == "encoder":  # its pooler and its second head are a choice of the run's
        parts = stored.parts if part.texts[0].add_binary_head else stored.parts & live.parts
        stored = stored.changed(parts=parts)
        live = live.changed(parts=parts, token_types=stored["token_types"])
    stored = stored.changed(prediction_layers=min(stored["prediction_layers"], live["prediction_layers"]))
    if losses := differences(stored, live):
        raise ReloomError(
            f"The live model computes another model than the checkpoint's:{describe_losses(losses)}\n"
            "If that is meant, give the live model's settings with set=."
        )
    return stored.changed(vocab_size=rows)


def _cut(
    model: Model, placement: Placement, part: MegatronPart, live: Collection[tuple[Rank, str]]
) -> dict[tuple[Rank, str], Tensor]:
    rows = placement.structure["vocab_size"]
    padded = {role: t.pad_rows(rows) for role in VOCABULARY_ROLES if (t := model.weights.get(role))}
    cut = placement.cut({**model.weights, **padded}, {rank for rank, _ in live})
    states = with_cut_norms(cut, part.args(), part.ranks.tp)
    found = {
        (rank, name): states[rank].get(name) or states[rank].get(name.replace(NEWER_INNER_LAYER, INNER_LAYER))
        for rank, name in live
    }
    if lacking := [name for (_, name), tensor in found.items() if tensor is None]:
        raise ReloomError(
            f"The checkpoint has nothing for {some(lacking)}, so the model would be partly random."
        )
    return {key: tensor for key, tensor in found.items() if tensor}
