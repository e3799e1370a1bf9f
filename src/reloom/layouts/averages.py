"""`--pick ema`: a moving average of the weights, which a run keeps beside them.

The average takes the place of each weight that it has. Buffers and frozen weights are seldom averaged, and stay.
"""

import re
from collections.abc import Mapping
from typing import Any

from reloom.containers.inert import Object
from reloom.errors import ReloomError, some
from reloom.families.live_names import unwrapped
from reloom.families.request import Request
from reloom.layouts.optimizers.numbering import named
from reloom.layouts.optimizers.order import Order
from reloom.model.ledger import Ledger
from reloom.tensor.checks import same_bits
from reloom.tensor.lazy import Tensor

EMA = "ema"
LIGHTNINGS_LIVE = "current_model_state"  # Its WeightAveraging then keeps the average under `state_dict`.

_NAME = re.compile(r"(\w+_)?ema(_\w+)?|(averaged|swa)_model")
_HOLDER = re.compile(rf"((?:\w+\.){{0,3}}?(?P<name>{_NAME.pattern}))\.")
_OF_TORCHTITAN = re.compile(r"ema\.state\.(?P<weight>.+)\.ema_params\.(?P<name>\w+)")
_NUMBERED = re.compile(r"shadow_params\.([0-9]+)")
_NOT_AVERAGED = re.compile(r"(online_model|collected_params)\..*|n_averaged|initted|step|num_updates|decay")
_MOST_NESTED = 3


def is_average(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name) or name.startswith(("decay_", "half_life_")))


def choose_in_lightning(resumes: bool, ledger: Ledger) -> None:
    """Turns `--pick` into the name of an entry, for a save that has `LIGHTNINGS_LIVE`."""
    if ledger.pick is None and not resumes:
        ledger.remarks.note(
            f"The weights are the run's average, as Lightning loads them. --pick {LIGHTNINGS_LIVE} gives its own."
        )
    if ledger.pick in (None, EMA):
        ledger.pick = LIGHTNINGS_LIVE if resumes else "state_dict"


def tensors_within(value: Any, name: str, depth: int = 0) -> dict[str, Tensor]:
    """An average's own state dict may hold lists, and settings such as its decay."""
    value = value.items if isinstance(value, Object) else value
    if not isinstance(value, dict | list) or depth > _MOST_NESTED:
        return {name: value} if isinstance(value, Tensor) else {}
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        n: t for key, inner in entries for n, t in tensors_within(inner, f"{name}.{key}", depth + 1).items()
    }


def with_picked_average(
    tensors: Mapping[str, Tensor], ledger: Ledger, in_order: bool = False
) -> dict[str, Tensor]:
    """Gives `tensors` unchanged unless `--pick` names an average that lies among them, beside the weights.

    They must be `in_order`, as in a state dict, for an average that numbers its tensors.
    """
    averages: dict[str, dict[str, Tensor]] = {}
    weights = {}
    for name, tensor in tensors.items() if is_average(ledger.pick) else ():
        if found := _OF_TORCHTITAN.fullmatch(name):
            averages.setdefault(found["name"], {})[found["weight"]] = tensor
        elif found := _HOLDER.match(name):
            averages.setdefault(found["name"], {})[name.removeprefix(found[0])] = tensor
        else:
            weights[name] = tensor
    if not averages or not weights:
        return dict(tensors)
    if ledger.pick == EMA and EMA not in averages:
        if len(averages) > 1:
            raise ReloomError(
                f"There are several averages: {some(sorted(averages))}. Name one.", code="usage"
            )
        [ledger.pick] = averages
    picked = str(ledger.picked(averages, "averages"))
    average = {name: tensor for name, tensor in averages[picked].items() if not _NOT_AVERAGED.fullmatch(name)}
    is_numbered = in_order and all(map(_NUMBERED.fullmatch, average))
    placed = _by_number(average, weights, picked) if is_numbered else _by_name(average, weights, picked)
    for name in weights.keys() - placed.keys():  # A tied matrix is averaged under one of its names.
        twins = (own for own in list(placed) if _is_tied(name, weights[name], weights[own]))
        placed |= {name: placed[twin]} if (twin := next(twins, None)) else {}
    ledger.remarks.dropped |= dict.fromkeys(averages.keys() - {picked}, f"not of --pick {picked}")
    ledger.remarks.dropped |= dict.fromkeys(placed, f"--pick {picked} has its average")
    if rest := [name for name in weights if name not in placed]:
        ledger.remarks.note(f"{picked} has no average of {some(rest, 3)}, so those are the run's own.")
    return weights | placed


def _is_tied(name: str, tensor: Tensor, other: Tensor) -> bool:
    """Values are read only for the matrices outside the layers, which are few."""
    is_at_an_end = len(tensor.shape) > 1 and not any(map(str.isdecimal, name.split(".")))
    return tensor == other or (is_at_an_end and same_bits(tensor, other))


def _by_name(average: Mapping[str, Tensor], weights: Mapping[str, Tensor], picked: str) -> dict[str, Tensor]:
    """Each side has the same names behind whatever the script nested it in."""
    plain = {unwrapped(name): name for name in weights}
    own = {unwrapped(name): tensor for name, tensor in average.items()}
    parts = max(own, key=len, default="").split(".")
    for depth in range(min(len(parts), _MOST_NESTED + 1)):
        start, rest = "".join(f"{part}." for part in parts[:depth]), ".".join(parts[depth:])
        for nest in (name.removesuffix(rest) for name in plain if f".{name}".endswith(f".{rest}")):
            placed = {plain.get(nest + name.removeprefix(start), ""): tensor for name, tensor in own.items()}
            if all(
                name in weights and weights[name].shape == tensor.shape for name, tensor in placed.items()
            ):
                return placed
    raise ReloomError(
        f"The tensors of {picked}, such as {some(average, 2)}, are not those of the weights beside it."
    )


def _by_number(
    average: Mapping[str, Tensor], weights: Mapping[str, Tensor], picked: str
) -> dict[str, Tensor]:
    once = set({tensor: name for name, tensor in reversed(list(weights.items()))}.values())
    order = Order([name for name in weights if name in once])
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    [names] = named(order, shapes, [[tensor.shape for tensor in average.values()]], Request(), picked)
    return dict(zip(names, average.values(), strict=True))
