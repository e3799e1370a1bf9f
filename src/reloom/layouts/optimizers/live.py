"""A model and its training state under the names of a transformers model in memory."""

from collections.abc import Mapping
from dataclasses import replace

from reloom.families.hf_names import hf_named
from reloom.families.placing import Packed
from reloom.layouts.optimizers import muon
from reloom.layouts.optimizers.adapters import name_in_memory
from reloom.model.model import Model
from reloom.model.optimizers import MUON
from reloom.model.remarks import Remarks
from reloom.model.roles import OUTPUT, OUTPUT_BIAS, WORDS
from reloom.model.training import Training
from reloom.tensor.lazy import Tensor


def trained_roles(model: Model) -> list[str]:
    """Gives those that transformers makes parameters of. It builds no prediction layers."""
    if model.structure is None:
        return list(model.weights)
    sites = model.structure.sites()
    unbuilt = tuple({site.prefix.format(site.layer) for site in sites if site.prediction is not None})
    return [r for r, slot in model.structure.slots.items() if slot.trained and not r.startswith(unbuilt)]


def is_adapter(model: Model) -> bool:
    """Tells whether it is an adapter that was left unmerged."""
    return model.source.is_adapter and "peft_type" in model.config


def _named(model: Model) -> Packed:
    if is_adapter(model):
        return {
            name_in_memory(name, model.config): (tensor, (name,)) for name, tensor in model.weights.items()
        }
    return hf_named(model, live=True)


def parameters(model: Model) -> dict[str, tuple[str, ...]]:
    """Gives the name and the roles of each, as `named_parameters` gives it: once."""
    waiting, found = set(trained_roles(model)), {}
    for name, (_, roles) in _named(model).items():
        if waiting.issuperset(roles):
            found[name] = roles
            waiting.difference_update(roles)
    return found


def state_dict(model: Model) -> Packed:
    """A tied weight stands under each of its names."""
    named, structure = _named(model), model.structure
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
    training = model.training.only(trained_roles(model))
    for role in model.training.members.keys() - training.members.keys():
        remarks.dropped[f"moments of {role}"] = "transformers does not train it"
    return replace(model, training=replace(training, megatron_schedule={}))


def with_muon_of(target: muon.Muon, model: Model, remarks: Remarks) -> Model:
    """`target` sees the parameters that transformers has. Only DeepSpeed's can take them head by head."""
    training = model.training
    assert training
    if MUON not in training.optimizers:
        return model
    ways = [muon_matrices(model)]
    ways += [muon_matrices(model, by_head=True)] if target is muon.DEEPSPEED else []
    return replace(model, training=muon.fitted(training, target, ways, remarks))


def muon_matrices(model: Model, by_head: bool = False) -> frozenset[str]:
    assert model.training
    shaped = [(tensor.shape, roles) for tensor, roles in _named(model).values()]
    plain = muon.matrices(shaped, model, model.training)
    is_fused = any("attention.key" in way for way in plain)  # DeepSpeed leaves such a projection whole.
    return plain | muon.heads(model.training, "DeepSpeed") if by_head and not is_fused else plain


def by_parameter(model: Model) -> Training:
    """Gives the state of a model that `within_transformers` returned, keyed by parameter."""
    assert model.training

    def pack(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, (tensor, _) in _named(model.holding(values)).items()}

    return model.training.packed(parameters(model), pack)
