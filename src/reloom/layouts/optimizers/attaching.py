"""Gives a model the training state that was stored under its weights' own names."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from reloom.errors import ReloomError, some
from reloom.families.hf_names import read_hf_names
from reloom.layouts.optimizers import muon
from reloom.layouts.optimizers.masters import confirmed_masters
from reloom.layouts.optimizers.records import OWN_MASTER
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.model.training import Training
from reloom.tensor.lazy import Tensor


def with_hf_state(
    model: Model, stored: Mapping[str, Tensor], state: Training, config: Config, ledger: Ledger
) -> Model:
    return with_state(
        model, stored, state, lambda twin: read_hf_names(twin, config, not model.structure), ledger
    )


def with_state(
    model: Model,
    stored: Mapping[str, Tensor],
    state: Training,
    read: Callable[[Ledger], Model],
    ledger: Ledger,
) -> Model:
    """`state` is keyed as `stored` is, from which `read` made `model`."""
    require_values_as_stored(ledger)
    if strays := [n for n in state.members if n not in stored and n not in ledger.remarks.dropped]:
        raise ReloomError(f"The optimizer has state for {some(strays)}, which the model lacks.")
    moments = {kind: as_roles(model, stored, values, read) for kind, values in state.moments.items()}
    masters = confirmed_masters(moments.pop(OWN_MASTER, {}), model.weights, "The optimizer", ledger)
    trained = [role for role in model.weights if any(role in of for of in moments.values())]
    training = replace(state.taken({role: model.origins[role][0] for role in trained}), moments=moments)
    parameters: dict[str, list[str]] = {}
    for role in muon.members(training):
        parameters.setdefault(model.origins[role][0], []).append(role)
    shaped = [(stored[name].shape, roles) for name, roles in parameters.items()]
    training = replace(training, matrices=muon.matrices(shaped, model, training))
    return replace(model.holding(masters), training=training)


def require_values_as_stored(ledger: Ledger) -> None:
    if ledger.remarks.changes:
        raise ReloomError(
            f"The moments cannot follow what reading does to the weights: {ledger.remarks.changes[0].text}."
        )


def as_roles(
    model: Model, stored: Mapping[str, Tensor], values: Mapping[str, Tensor], read: Callable[[Ledger], Model]
) -> dict[str, Tensor]:
    """Arranges `values` as `read` arranged the `stored` tensors of the same names, by reading them in their place."""
    used = {name for role in model.weights for name in model.origins[role]}
    for name in used & values.keys():
        if values[name].shape != stored[name].shape:
            raise ReloomError(
                f"{name} has the shape {list(stored[name].shape)}, but the optimizer's state for it has "
                f"{list(values[name].shape)}."
            )
    twin = Ledger()
    twin.add({name: values.get(name, tensor) for name, tensor in stored.items() if name in used})
    found = read(twin).weights
    if odd := found.keys() ^ model.weights.keys():
        raise ReloomError(f"The optimizer's state cannot be matched with {some(sorted(odd))}.")
    return {
        role: found[role]
        for role in model.weights
        if model.origins[role] and all(name in values for name in model.origins[role])
    }
