"""Tells which parameter each number of a torch optimizer stands for, where some were frozen or grouped by a script.

Each group lists its parameters in the model's order, and its moments have their shapes. A reading is taken only if no
other of its kind fits as well.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby, product
from typing import Any, TypeAlias

from reloom.errors import ReloomError, some
from reloom.families.live_names import unwrapped
from reloom.families.request import Request
from reloom.layouts.optimizers import records
from reloom.layouts.optimizers.order import Order, is_spared
from reloom.model.training import Training
from reloom.tensor.boxes import Shape
from reloom.tensor.lazy import Tensor

Shapes: TypeAlias = Mapping[str, Shape]
# A parameter that never had a gradient has no state to tell its shape.
Wanted: TypeAlias = Sequence[Shape | None]
Reading: TypeAlias = tuple[tuple[str, ...], ...]

_PART = re.compile(r"(?:[^.0-9][^.]*\.){0,3}")  # such as a tower's blocks, its projector or the embedding
_MOST_GROUPS, _MOST_POSITIONS = 12, 2000


def numbered_training(
    saved: Sequence[Any], order: Callable[[], tuple[Order, Shapes]], request: Request, where: object
) -> Training:
    """It takes the state dicts of one or more optimizers. `order` is asked only if they name no parameters."""
    parts = [records.parts_of(each, where) for each in saved]
    groups = [group for _, own in parts for group in own]
    if any(states.keys() - {key for group in own for key in group["params"]} for states, own in parts):
        raise ReloomError(
            f"{where} is damaged: it has the state of a parameter that no group has.", code="damaged"
        )
    held = [[states.get(key) for key in group["params"]] for states, own in parts for group in own]
    wanted = [[_shape(state, where) for state in states] for states in held]
    stated = [group.get("param_names", group["params"]) for group in groups]
    if all(map(_are_names, stated, held)):
        names: Sequence[Sequence[str]] = [[unwrapped(name, outermost=True) for name in own] for own in stated]
    else:
        names = named(*order(), wanted, request, where)
    states = {n: state for own, of in zip(names, held, strict=True) for n, state in zip(own, of, strict=True)}
    return records.training_from(states, list(zip(groups, names, strict=True)), where)


def _are_names(names: Any, states: Sequence[Any]) -> bool:
    return isinstance(names, list) and len(names) == len(states) and all(type(name) is str for name in names)


def _shape(state: Any, where: object) -> Shape | None:
    if not isinstance(state, dict) or not state:
        return None
    moment = state[records.kinds_in(state, where)[0]]
    return moment.shape if isinstance(moment, Tensor) else None


def named(order: Order, shapes: Shapes, wanted: Sequence[Wanted], request: Request, where: object) -> Reading:
    names = _without_frozen(order.names, request)
    trainers = Order(names, order.layer_norms).trainer_groups()
    if list(map(len, wanted)) == [len(names)]:
        return (tuple(names),)
    rules: list[Callable[[str], bool]] = [
        lambda name: is_spared(name, order.layer_norms),
        lambda name: len(shapes[name]) < 2,
    ]
    found = {r for rule in rules for r in _by_whole_parts(names, shapes, wanted, rule)}
    if tuple(map(tuple, trainers)) in found:
        return tuple(map(tuple, trainers))
    found = found or _one_by_one(names, shapes, wanted)
    # Readings that differ only in parameters without state are the same.
    distinct = {
        tuple(
            name
            for own, of in zip(each, wanted, strict=True)
            for name, shape in zip(own, of, strict=True)
            if shape is not None
        )
        for each in found
    }
    if len(distinct) == 1:
        return min(found)
    if not found:
        raise ReloomError(
            f"{where} numbers {list(map(len, wanted))} parameters in its groups, and their shapes are not those of "
            "this model in its order. The run had another model, or sorted its parameters. An optimizer that is "
            "given named_parameters() records their names."
        )
    first, second, *_ = distinct
    doubtful = sorted(set(first) ^ set(second)) or [a for a, b in zip(first, second, strict=True) if a != b]
    raise ReloomError(
        f"{where} numbers its parameters, and their shapes do not tell which were frozen, or in which group each was: "
        f"{some(doubtful, 3)}. Name the frozen ones with --set optimizer.frozen=GLOB,GLOB."
    )


def _without_frozen(names: list[str], request: Request) -> list[str]:
    stated = request.of_optimizer.get("frozen") or []
    globs = [str(glob).strip() for glob in (stated if isinstance(stated, list) else str(stated).split(","))]
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in names):
            raise ReloomError(
                f"--set optimizer.frozen={glob} matches no parameter. Their names are like {some(names, 3)}.",
                code="usage",
            )
    return [name for name in names if not any(fnmatchcase(name, glob) for glob in globs)]


def _fit(names: Sequence[str], shapes: Shapes, wanted: Wanted, start: int) -> bool:
    room = wanted[start : start + len(names)]
    return len(room) == len(names) and all(
        shape in (None, shapes[n]) for n, shape in zip(names, room, strict=True)
    )


def _by_whole_parts(
    names: Sequence[str], shapes: Shapes, wanted: Sequence[Wanted], is_spared: Callable[[str], bool]
) -> list[Reading]:
    """Each part of the model is frozen, or else has one group for what decays and one for what is spared."""
    if len(wanted) > _MOST_GROUPS:
        return []
    readings: dict[tuple[int, ...], list[Reading]] = {(0,) * len(wanted): [((),) * len(wanted)]}
    for _, run in groupby(names, lambda name: _PART.findall(name)[0]):
        part = [(name, is_spared(name)) for name in run]
        ways = {
            tuple(
                tuple(name for name, spared in part if homes[spared] == home) for home in range(len(wanted))
            )
            for homes in product(range(len(wanted)), repeat=2)
        }
        grown = {starts: list(found) for starts, found in readings.items()}
        for (starts, found), way in product(readings.items(), ways):
            if all(_fit(own, shapes, of, start) for own, of, start in zip(way, wanted, starts, strict=True)):
                longer = [tuple(old + new for old, new in zip(each, way, strict=True)) for each in found]
                kept = grown.setdefault(tuple(map(len, longer[0])), [])
                kept += longer[: _MOST_GROUPS - len(kept)]
        if len(readings := grown) > _MOST_POSITIONS:
            return []
    return readings.get(tuple(map(len, wanted)), [])


def _one_by_one(names: Sequence[str], shapes: Shapes, wanted: Sequence[Wanted]) -> set[Reading]:
    """A group is certain if its earliest possible members are also its latest. It then leaves fewer to the others."""
    certain: dict[int, tuple[str, ...]] = {}
    while len(certain) < len(wanted):
        taken = {name for own in certain.values() for name in own}
        free, bounds = [name for name in names if name not in taken], {}
        for number in (number for number in range(len(wanted)) if number not in certain):
            early = tuple(_earliest(free, shapes, wanted[number]))
            if len(early) < len(wanted[number]):
                return set()
            bounds[number] = early, tuple(_earliest(free[::-1], shapes, wanted[number][::-1]))[::-1]
        settled = next((number for number, (early, late) in bounds.items() if early == late), None)
        if settled is None:
            return {
                tuple(certain[n] if n in certain else bounds[n][end] for n in range(len(wanted)))
                for end in (0, 1)
            }
        certain[settled] = bounds[settled][0]
    return {tuple(certain[number] for number in range(len(wanted)))}


def _earliest(names: Sequence[str], shapes: Shapes, wanted: Wanted) -> Iterator[str]:
    waiting = iter(names)
    for shape in wanted:
        if (name := next((name for name in waiting if shape in (None, shapes[name])), None)) is not None:
            yield name
