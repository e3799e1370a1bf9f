"""The groups that Trainer makes of a model's parameters. Its optimizer.pt has numbers in place of their names.

Shapes cannot tell a query from a key or one norm from another, so a family that gives no order is refused.
"""

import re
from collections.abc import Collection

from reloom.errors import ReloomError, some
from reloom.model.family import Family

# Trainer spares these names, and every torch LayerNorm whatever its name.
_SPARED_NAMES = r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)"
_NEVER_DECAYS = re.compile(rf"{_SPARED_NAMES}|\.(ln|ln_[12f]|layer_norm[12])\.")
_IN_TOWER = re.compile(r"model\.(?!language_model\.)")


def trainer_groups(names: Collection[str], family: Family) -> list[list[str]]:
    """Gives the parameters that Trainer decays, and the others."""

    def is_spared(name: str) -> bool:
        is_layer_norm = family.undecayed and re.search(family.undecayed, name)
        return bool(is_layer_norm or _NEVER_DECAYS.search(name.lower()))

    ordered = in_order(names, family)
    return [[name for name in ordered if is_spared(name) == spared] for spared in (False, True)]


def in_order(names: Collection[str], family: Family) -> list[str]:
    order = family.parameter_order
    if not family.text:
        return _sorted(names, order, family)
    tower = _sorted([n for n in names if _IN_TOWER.match(n)], f"model {family.tower_order}", family)
    return tower + _sorted([n for n in names if not _IN_TOWER.match(n)], f"language_model {order}", family)


def _sorted(names: Collection[str], order: str, family: Family) -> list[str]:
    rank = {word: number for number, word in enumerate(dict.fromkeys(["weight", "bias", *order.split()]))}
    split = {name: name.split(".") for name in names}
    if unknown := [
        name for name, parts in split.items() if not all(p in rank or p.isdecimal() for p in parts)
    ]:
        raise ReloomError(
            f"Trainer's optimizer.pt numbers the parameters, and reloom does not know where a {family.model_type} "
            f"model has {some(unknown, 2)}. dcp keeps the optimizer's state by name."
        )

    def place(parent: str, word: str) -> int:
        return int(word) if word.isdecimal() else rank.get(f"{parent}.{word}", rank[word])

    return sorted(split, key=lambda name: list(map(place, ["", *split[name]], split[name])))
