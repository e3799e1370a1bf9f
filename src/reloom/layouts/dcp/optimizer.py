"""Reads the optimizers, the scheduler and the loss scaler among the keys of a distributed checkpoint."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from reloom.containers.dcp import Dcp
from reloom.errors import ReloomError, some
from reloom.families.live_names import unwrapped
from reloom.layouts.dcp.keys import OTHER_STATE
from reloom.layouts.optimizers import loss_scales, records, schedules
from reloom.model.schedule import CONSTANT, Schedule
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.stored import is_count


def training_in(dcp: Dcp, folder: Location) -> Training:
    """It is keyed by the names of the parameters. Several optimizers, such as Muon beside Adam, become one state."""
    keys = [*dcp.tensors, *dcp.objects]
    owners = {key.partition("param_groups")[0] for key in keys if re.search(r"(^|\.)param_groups(\.|$)", key)}
    if not owners:
        raise records.no_state(folder, "no key has param_groups in it")

    def value(key: str) -> Any:
        return dcp.tensors[key] if key in dcp.tensors else dcp.objects[key].open().content

    def entries(prefix: str) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for key in (key for key in keys if key.startswith(prefix)):
            name, _, entry = key.removeprefix(prefix).rpartition(".")
            found.setdefault(name, {})[entry] = value(key)
        return found

    states: dict[str, Any] = {}
    groups: list[dict[Any, Any]] = []
    for owner in sorted(owners):
        whole = f"{owner}param_groups"
        listed = value(whole) if whole in dcp.objects else _groups(entries(f"{whole}."))
        own, own_groups = records.parts_of(
            {"state": entries(f"{owner}state."), "param_groups": listed}, folder
        )
        if twice := own.keys() & states.keys():
            raise ReloomError(
                f"{folder} holds several optimizers of {some(sorted(twice), 2)}; --optimizer carries one."
            )
        states, groups = states | own, groups + own_groups
    if any(type(name) is not str for group in groups for name in group["params"]):
        raise ReloomError(
            f"{folder} numbers its parameters. Save the result of get_state_dict, which names them."
        )
    training = records.training_from(states, [(group, group["params"]) for group in groups], folder)

    def beside(ending: str) -> dict[str, Any]:
        """Gives the record that has a key with this ending."""
        first = min(
            (key for key in keys if re.search(ending, key) and OTHER_STATE.match(key)), key=len, default=""
        )
        start = first.rpartition(".")[0] + "."
        return _nested(
            {key.removeprefix(start): value(key) for key in keys if first and key.startswith(start)}
        )

    scheduler = beside(r"schedul\w*(\.[0-9]+)?\.last_epoch$")
    samples = beside(r"^progress\.samples$").get("samples")
    step = beside(r"^train_state\.step$").get("step") if training.step is None else None
    training = replace(
        training,
        iteration=records.position_in(scheduler, step if is_count(step) else training.iteration),
        samples=samples if is_count(samples) else None,
        loss_scale=loss_scales.read(beside(r"(scaler|MixedPrecision)\.scale$"), folder),
    )
    is_by_step = training.iteration == training.step
    return training.following(schedules.of_torch(scheduler, training.iteration) if is_by_step else None)


def with_automodels_schedule(training: Training, dcp: Dcp) -> Training:
    """Its scheduler counts steps, and does not record the rate that the warm-up starts from."""
    own = {
        key.removeprefix("sched."): dcp.objects[key].open().content
        for key in dcp.objects
        if key.startswith("sched.")
    }
    counts = [own.get(key) for key in ("num_steps", "lr_warmup_steps", "lr_decay_steps")]
    if not all(map(is_count, counts)) or not all(
        type(own.get(key)) in (int, float) for key in ("max_lr", "min_lr")
    ):
        return training
    (steps, warmup, end), style = map(int, map(str, counts)), own.get("lr_decay_style")
    is_regular = steps >= warmup and own["max_lr"] > 0 and own.get("start_wd") == own.get("end_wd")
    if not is_regular or style not in (CONSTANT, "linear", "cosine") or end <= warmup:
        return training.following(None)
    shape = Schedule(
        style=style, warmup=warmup, decay_from=warmup, decay_to=end, floor=own["min_lr"] / own["max_lr"]
    )
    groups = tuple(replace(group, peak_lr=float(own["max_lr"])) for group in training.groups)
    found = replace(training, groups=groups).following(
        Schedule(style=CONSTANT, warmup=warmup) if style == CONSTANT else shape
    )
    return found if found.schedule and steps == training.iteration else training


def _nested(record: dict[str, Any]) -> dict[str, Any]:
    """Puts the two schedulers of a SequentialLR, whose keys were flattened, back in a list."""
    starts = ("_schedulers.0.", "_schedulers.1.")
    inner = [
        {key.removeprefix(s): value for key, value in record.items() if key.startswith(s)} for s in starts
    ]
    return record | {"_schedulers": inner} if all(inner) else record


def _groups(entries: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """They are numbered or, in a flattened state dict, repeated for each parameter."""
    if all(name.isdecimal() for name in entries):
        return [entries[name] for name in sorted(entries, key=int)]
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for name, record in entries.items():
        settings = tuple(records.group_from(record, (), f"The group of {name}").settings.values())
        groups.setdefault(settings, record | {"params": []})["params"].append(name)
    return list(groups.values())


def under_keys(training: Training, keys: Collection[str], folder: Location) -> Training:
    """Keys it as the weights are, which have the same names behind whatever the script nested them in."""
    plain = {unwrapped(key): key for key in keys}
    longest = unwrapped(max(training.members, key=len))
    for nest in (key.removesuffix(longest) for key in plain if f".{key}".endswith(f".{longest}")):
        if all(nest + unwrapped(name) in plain for name in training.members):
            return training.taken({plain[nest + unwrapped(name)]: name for name in training.members})
    raise ReloomError(f"{folder}: the optimizer's parameters, such as {longest}, are not those of the model.")
