"""The order of a model's parameters in memory, by which torch's optimizers number them, and Trainer's two groups.

Shapes cannot tell a query from a key or one norm from another, so a model whose order is unknown is refused.
"""

import re
from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass

from reloom.errors import ReloomError, some
from reloom.families.catalogue.blueprint import Blueprint, blueprint
from reloom.families.catalogue.entries import classes_of
from reloom.families.catalogue.placement import Placement
from reloom.families.own_names import placement_of
from reloom.model.family import declared_classes
from reloom.model.model import Model

_SPARED_NAMES = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)")
_LAYER_NORMS_OF_A_PLUGIN = re.compile(r".*\.(ln|ln_[12f]|layer_norm[12])")


@dataclass(frozen=True)
class Order:
    names: list[str]
    layer_norms: Set[str] = frozenset()

    def trainer_groups(self) -> list[list[str]]:
        """Gives the parameters that Trainer decays, and the others."""
        return [[n for n in self.names if is_spared(n, self.layer_norms) == does] for does in (False, True)]


def is_spared(name: str, layer_norms: Set[str]) -> bool:
    """Trainer spares some names from decay, and every torch LayerNorm whatever its name."""
    parts = name.split(".")
    holders = (".".join(parts[:depth]) for depth in range(1, len(parts)))
    return bool(_SPARED_NAMES.search(name.lower())) or not layer_norms.isdisjoint(holders)


def order_of(model: Model, names: Collection[str]) -> Order:
    """`names` are those of its tensors in memory, with any one name of a tied one. Buffers are left out."""
    if model.family and model.family.parameter_order:
        modules = (name.rpartition(".")[0] for name in names)
        norms = set(filter(_LAYER_NORMS_OF_A_PLUGIN.fullmatch, modules))
        return Order(in_stated_order(names, model.family.parameter_order), norms)
    made = _blueprint_of(model)
    placement, listed = Placement(made, {}), made.parameters()
    given = {
        placement.original(name): name for name in sorted(names, key=made.ties.__contains__, reverse=True)
    }
    known = {*listed, *made.untrained}
    if unknown := [name for name in names if name not in known]:
        raise _unknown(unknown)
    owners = (name if name in names else given.get(placement.original(name)) for name in listed)
    return Order(list(dict.fromkeys(filter(None, owners))), made.layer_norms)


def _blueprint_of(model: Model) -> Blueprint:
    if model.structure is None:
        if placement := placement_of(model):
            return placement.blueprint
    else:
        config = model.hf_config()
        classes = classes_of(config.get("model_type"))
        for name in filter(classes.__contains__, declared_classes(config)):
            return blueprint(classes[name], config, len(model.weights))
    raise ReloomError(
        f"The optimizer's file numbers the parameters, and only its own code knows their order in a "
        f"{model.config.get('model_type')} model. dcp keeps the optimizer's state by name."
    )


def in_stated_order(names: Iterable[str], order: str) -> list[str]:
    """A plug-in's family states the words of its names, with siblings in order."""
    rank = {word: number for number, word in enumerate(dict.fromkeys(["weight", "bias", *order.split()]))}
    split = {name: name.split(".") for name in names}
    if unknown := [n for n, parts in split.items() if not all(p in rank or p.isdecimal() for p in parts)]:
        raise _unknown(unknown)
    return sorted(split, key=lambda name: [int(p) if p.isdecimal() else rank[p] for p in split[name]])


def _unknown(names: Iterable[str]) -> ReloomError:
    return ReloomError(
        f"The optimizer's file numbers the parameters, and reloom does not know where the model has "
        f"{some(names, 2)}. dcp keeps the optimizer's state by name."
    )
