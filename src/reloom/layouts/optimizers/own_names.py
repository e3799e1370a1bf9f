"""Moves the state of a model without a table between the names that transformers stores and those in memory."""

from collections.abc import Mapping
from dataclasses import replace

from reloom.families.own_names import as_in_memory, placement_of
from reloom.model.model import Model
from reloom.model.training import Training
from reloom.tensor.lazy import Tensor


def in_memory(model: Model) -> Model:
    """Does what `as_in_memory` does, to the training state too."""
    if model.structure or not (training := model.training):
        return as_in_memory(model)
    bare = replace(model, training=None, origins={name: (name,) for name in model.weights})
    if (plain := as_in_memory(bare)) is bare:
        return model
    # The further names of a tied parameter come last, and get no state.
    owners = {plain.origins[name]: name for name in reversed(list(plain.weights))}
    parameters = {n: plain.origins[n] for n, t in plain.weights.items() if _is_own(n, t, plain, owners)}
    training = training.packed(parameters, lambda of: as_in_memory(bare.holding(of)).weights)
    origins = {
        name: tuple(o for part in plain.origins[name] for o in model.origins[part]) for name in plain.weights
    }
    return replace(plain, origins=origins, training=training)


def _is_own(name: str, tensor: Tensor, model: Model, owners: Mapping[tuple[str, ...], str]) -> bool:
    owner = owners[model.origins[name]]
    return owner == name or model.weights[owner] is not tensor


def as_stored(model: Model, training: Training) -> Training:
    """`training` is keyed as `in_memory(model)` is."""
    if not (placement := placement_of(model)):
        return training
    sources = {name: live for live, name in placement.stored.items()}
    by_original = {placement.original(live): name for name, live in sources.items()}
    sources |= {
        by_original[original]: live
        for live in training.members.keys() - placement.stored.keys()
        if (original := placement.original(live)) in by_original
    }
    rearranged = [
        group for group in placement.groups.values() if group.shapes.keys() <= training.members.keys()
    ]
    for group in rearranged:
        sources |= {name: name if name in group.shapes else next(iter(group.shapes)) for name in group.stored}
    found = training.taken(sources)
    moments = {kind: dict(of) for kind, of in found.moments.items()}
    for group in (group for group in rearranged if group.knows_shapes):
        back = group.rearranged(model.weights)[1]
        for kind, of in training.moments.items():
            moments[kind] |= back(of) if group.shapes.keys() <= of.keys() else {}
    return replace(found, moments=moments)
