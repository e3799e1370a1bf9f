"""A model and its training state under the names of a transformers model in memory."""

from dataclasses import replace

from reloom.errors import ReloomError
from reloom.families.hf_names import hf_named
from reloom.families.placing import Packed
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, OUTPUT_BIAS, WORDS
from reloom.model.training import Training


def trained_roles(model: Model) -> list[str]:
    """Gives those that transformers makes parameters of. It builds no prediction layers."""
    if model.structure is None:
        return list(model.weights)
    sites = model.structure.sites()
    unbuilt = tuple({site.prefix.format(site.layer) for site in sites if site.prediction is not None})
    return [r for r, slot in model.structure.slots.items() if slot.trained and not r.startswith(unbuilt)]


def parameters(model: Model) -> dict[str, tuple[str, ...]]:
    """Gives the name and the roles of each, as `named_parameters` gives it: once."""
    waiting, found = set(trained_roles(model)), {}
    for name, (_, roles) in hf_named(model, live=True).items():
        if waiting.issuperset(roles):
            found[name] = roles
            waiting.difference_update(roles)
    return found


def state_dict(model: Model) -> Packed:
    """A tied weight stands under each of its names."""
    named, structure = hf_named(model, live=True), model.structure
    if structure is None or model.family is None:
        return named
    spellings = model.family.live_schema.spellings
    aliases = {
        name: r for r in (WORDS, OUTPUT_BIAS) if set(spellings(r)) & named.keys() for name in spellings(r)
    }
    if structure.tied and "lm_head" in structure.parts:
        aliases[spellings(OUTPUT)[0]] = WORDS
    return named | {name: (model.weights[role], (role,)) for name, role in aliases.items()}


def within_transformers(model: Model, remarks: Remarks) -> Model:
    """Drops the state that a transformers model has no parameter for."""
    assert model.training
    training = model.training.only(set(trained_roles(model)))
    for role in model.training.members.keys() - training.members.keys():
        remarks.dropped[f"exp_avg*.{role}"] = "transformers does not train it"
    return replace(model, training=replace(training, schedule={}))


def by_parameter(model: Model) -> Training:
    """Gives the state of a model that `within_transformers` returned, keyed by parameter."""
    training = model.training
    assert training
    group_of = {role: number for number, group in enumerate(training.groups) for role in group.members}
    homes = {}
    for name, roles in parameters(model).items():
        if len(numbers := {group_of.get(role) for role in roles}) > 1:
            raise ReloomError(f"{name} is one parameter, but the run did not train all its parts alike.")
        if (home := numbers.pop()) is not None:
            homes[name] = home
    packed = {kind: hf_named(model.holding(of), live=True) for kind, of in training.moments.items()}
    return replace(
        training,
        moments={kind: {name: named[name][0] for name in homes} for kind, named in packed.items()},
        groups=tuple(
            replace(group, members=tuple(name for name, home in homes.items() if home == number))
            for number, group in enumerate(training.groups)
        ),
    )
