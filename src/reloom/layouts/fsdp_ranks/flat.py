"""FSDP1's optimizer, which sees one flat parameter for the model's root and one for each layer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reloom.containers.dtensor import Share, joined
from reloom.errors import ReloomError
from reloom.tensor.checks import Check
from reloom.tensor.lazy import Tensor

_LAYER = re.compile(r".*?\.[0-9]+\.")


def units_of(names: Sequence[str]) -> list[list[str]]:
    """These are the units in which verl wraps a model. The state dict lists the parameters of a unit in the order
    in which they are flattened."""
    units: dict[str, list[str]] = {"": []}
    for name in names:
        units.setdefault(layer[0] if (layer := _LAYER.match(name)) else "", []).append(name)
    return list(units.values())


def unflattened(
    parts: Sequence[Any], like: Sequence[Share], weights: Mapping[str, Tensor], replicas: list[Check]
) -> dict[str, Tensor]:
    """Joins each rank's part of the unit that holds `weights`. `like` has each rank's share of any one weight."""
    axes = tuple(None if axis is None else 0 for axis in like[0].axes)
    count = len({tuple(at for at, axis in zip(s.coordinates, axes, strict=True) if axis == 0) for s in like})
    sizes, first = [weight.size for weight in weights.values()], next(iter(weights))
    each = -(-sum(sizes) // count)
    if not all(isinstance(part, Tensor) and part.shape == (each,) for part in parts):
        raise ReloomError(
            f"The optimizer's flat parameter for {first} and its neighbours does not have their size. reloom reads "
            "FSDP1's state only where each layer is wrapped, nothing is frozen, and use_orig_params is off."
        )
    shares = [
        replace(s, local=part, shape=(each * count,), axes=axes) for s, part in zip(like, parts, strict=True)
    ]
    pieces = joined(shares, f"the moment of {first}", replicas).narrow(0, 0, sum(sizes)).split(sizes)
    return {name: piece.reshape(w.shape) for (name, w), piece in zip(weights.items(), pieces, strict=True)}
