"""Gives a model the state of optimizers that number its parameters, as Trainer's and Lightning's do."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.families.own_names import placement_of
from reloom.families.request import Request
from reloom.layouts.optimizers import live
from reloom.layouts.optimizers.adapters import adapter_order, name_in_memory, with_adapter_state
from reloom.layouts.optimizers.attaching import with_hf_state, with_state
from reloom.layouts.optimizers.numbering import Shapes, numbered_training
from reloom.layouts.optimizers.order import Order, order_of
from reloom.layouts.optimizers.own_names import as_stored, in_memory
from reloom.layouts.optimizers.records import OWN_MASTER
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.training import Training


def order_in_memory(model: Model) -> tuple[Order, Shapes]:
    """A model without a table must have the names that it has in memory."""
    shapes = {name: tensor.shape for name, (tensor, _) in live.state_dict(model).items()}
    if model.base:
        base = in_memory(model.base)
        every = order_of(base, live.state_dict(base))  # An adapter may be on either name of a tied matrix.
        return adapter_order(model.weights, model.config, every), shapes
    if live.is_adapter(model):
        raise ReloomError(
            "The optimizer's file numbers the parameters in the base's order. Name it with --base."
        )
    return order_of(model, _once(model) if model.structure is None else live.parameters(model)), shapes


def _once(model: Model) -> list[str]:
    """Gives one name of each tied parameter: the one that has state, if any has."""
    placement = placement_of(model)
    trained = model.training.members if model.training else {}
    found: dict[str, str] = {}
    for name in sorted(model.weights, key=lambda name: name not in trained):
        found.setdefault(placement.original(name) if placement else name, name)
    return list(found.values())


def with_numbered_state(
    model: Model,
    saved: Sequence[Any],
    positioned: Callable[[Training], Training],
    request: Request,
    where: object,
    ledger: Ledger,
) -> Model:
    """`saved` has each optimizer's state dict. `positioned` adds what the run records beside them."""
    living = in_memory(model)
    state = positioned(numbered_training(saved, lambda: order_in_memory(living), request, where))
    if live.is_adapter(model):
        sources = {name: name_in_memory(name, model.config) for name in model.weights}
        return with_adapter_state(model, _unnested(state, set(sources.values())), sources, ledger)
    # The optimizer knows the parameters as they are in memory, which is not how they are stored.
    named, parameters = live.state_dict(living), live.parameters(living)
    owners = {roles: name for name, roles in parameters.items()}
    state = _unnested(state, named)
    state = state.taken({owners.get(named[n][1], n) if n in named else n: n for n in state.members})
    origins = {role: (name,) for name, (_, roles) in named.items() for role in roles}
    living = replace(
        living, origins=origins | {r: (name,) for name, roles in parameters.items() for r in roles}
    )
    stored = {name: tensor for name, (tensor, _) in named.items()}
    if model.structure:
        return replace(with_hf_state(living, stored, state, model.config, ledger), origins=model.origins)
    if OWN_MASTER in state.moments:
        raise ReloomError(f"{where} has master weights of its own, and {model.obstacle}")
    found = with_state(living, stored, state, lambda twin: replace(living, weights=twin.tensors), ledger)
    assert found.training
    return replace(model, training=as_stored(model, found.training))


def _unnested(state: Training, names: Collection[str]) -> Training:
    """Removes the attribute under which a training module holds the model, where the optimizer names it."""
    first = next(iter(state.members))
    for nest in (first[:end] for end in range(len(first)) if not end or first[end - 1] == "."):
        if all(name.removeprefix(nest) in names for name in state.members):
            return state.taken({name.removeprefix(nest): name for name in state.members})
    return state
