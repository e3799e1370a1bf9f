"""Sorts the flattened keys of a distributed checkpoint into weights, the optimizer's state and the rest."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from reloom.containers.dcp import METADATA, Dcp, read_dcp
from reloom.errors import ReloomError, some
from reloom.families.live_names import unwrapped
from reloom.families.request import Request
from reloom.layouts.one_save import judge_dcp
from reloom.layouts.optimizers import adam
from reloom.model.ledger import Ledger
from reloom.model.training import Training
from reloom.storage.location import Location
from reloom.tensor.stored import is_count

_NESTS = r"(?:(?:app|state|checkpoint)\.)*"
_OTHER_STATE = re.compile(
    rf"{_NESTS}(\w*optim\w*|opt|\w*schedul\w*|\w*scaler|rng\w*|data_?loader\w*|train(er|ing)?_state|progress"
    r"|(global_)?step|epoch|iteration)(?=\.|$)"
)
_ADAM_STEP = re.compile(r"\.state\..+\.step$")


def read_keys(folder: Location, request: Request, ledger: Ledger) -> Dcp:
    """Puts the weights in the ledger. Without `--optimizer`, only the steps of the state are looked at."""
    if not (folder / METADATA).is_file():
        raise ReloomError(
            f"{folder / METADATA} is missing. Either the save did not finish, or a copy of `*` left it behind."
        )

    def skips(key: str) -> bool:
        return not (request.optimizer or _ADAM_STEP.search(key)) and bool(_OTHER_STATE.match(key))

    judge_dcp(dcp := read_dcp(folder, skips), folder, ledger.remarks)
    weights = {key: tensor for key, tensor in dcp.tensors.items() if not _OTHER_STATE.match(key)}
    for key in (*dcp.skipped, *dcp.objects, *dcp.tensors.keys() - weights.keys()):
        if not (state := _OTHER_STATE.match(key)):
            ledger.drop(key, "not a tensor")
        elif not (request.optimizer and re.search("opt|schedul|progress", state[1])):
            ledger.drop(state[0], "training state, not read")
    ledger.add(weights)
    ledger.thorough_checks += dcp.chunks
    return dcp


def training_in(dcp: Dcp, folder: Location) -> Training:
    """It is keyed by the names of the parameters."""
    keys = [*dcp.tensors, *dcp.objects]
    owners = {key.partition("param_groups")[0] for key in keys if re.search(r"(^|\.)param_groups(\.|$)", key)}
    if not owners:
        raise adam.no_state(folder, "no key has param_groups in it")
    if len(owners) > 1:
        raise ReloomError(
            f"{folder} holds several optimizers, {some(sorted(owners))}; --optimizer carries one."
        )
    owner = owners.pop()

    def value(key: str) -> Any:
        return dcp.tensors[key] if key in dcp.tensors else dcp.objects[key].open().content

    def records(prefix: str) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for key in (key for key in keys if key.startswith(prefix)):
            name, _, entry = key.removeprefix(prefix).rpartition(".")
            found.setdefault(name, {})[entry] = value(key)
        return found

    whole = f"{owner}param_groups"
    listed = value(whole) if whole in dcp.objects else _groups(records(f"{whole}."))
    states, groups = adam.parts_of({"state": records(f"{owner}state."), "param_groups": listed}, folder)
    if any(type(name) is not str for group in groups for name in group["params"]):
        raise ReloomError(
            f"{folder} numbers its parameters. Save the result of get_state_dict, which names them."
        )
    training = adam.training_from(states, [(group, group["params"]) for group in groups], folder)

    def count(ending: str) -> int | None:
        found = (value(key) for key in dcp.objects if re.search(ending, key))
        return next(filter(is_count, found), None)

    position = count(r"schedul\w*(\.[0-9]+)?\.last_epoch$")
    iteration = training.step if position is None else position
    return replace(training, iteration=iteration, samples=count(r"^progress\.samples$"))


def _groups(records: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """They are numbered or, in a flattened state dict, repeated for each parameter."""
    if all(name.isdecimal() for name in records):
        return [records[name] for name in sorted(records, key=int)]
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for name, record in records.items():
        settings = tuple(adam.group_from(record, (), f"The group of {name}").settings.values())
        groups.setdefault(settings, record | {"params": []})["params"].append(name)
    return list(groups.values())


def under_keys(training: Training, keys: Collection[str], folder: Location) -> Training:
    """Keys it as the weights are, which have the same names behind whatever the script nested them in."""
    plain = {unwrapped(key): key for key in keys}
    longest = unwrapped(max(training.members, key=len))
    for nest in (key.removesuffix(longest) for key in plain if f".{key}".endswith(f".{longest}")):
        if all(nest + unwrapped(name) in plain for name in training.members):
            return training.renamed({name: plain[nest + unwrapped(name)] for name in training.members})
    raise ReloomError(f"{folder}: the optimizer's parameters, such as {longest}, are not those of the model.")
