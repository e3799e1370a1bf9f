"""Fits a run's groups to a framework that makes its own, and describes them to one whose script makes them."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from reloom.errors import some
from reloom.model.remarks import Difference, Remarks
from reloom.model.training import Group, Training

WEIGHT_DECAY = Difference(
    "weight-decay",
    "The target decides for itself which weights decay, and would decay others than the run did.",
    "Convert to `dcp` or `deepspeed-universal`, which keep the run's groups.",
)

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


def uneven(groups: Sequence[Group]) -> list[str]:
    """Names the settings in which they differ, but for having a decay or none."""
    groups = [group for group in groups if group.members]
    names = dict.fromkeys(name for group in groups for name in group.settings if name != "weight_decay")
    found = [name for name in names if len({group.settings.get(name) for group in groups}) > 1]
    return found + (["weight_decay"] if len({group.weight_decay for group in groups} - {0.0}) > 1 else [])


def judge_decay(
    groups: Sequence[Group], decays: Callable[[str], bool], target: str, remarks: Remarks
) -> None:
    if not any(group.weight_decay for group in groups if group.members):
        return
    for had, words in ((True, "does not decay"), (False, "decays")):
        if moved := [n for g in groups if bool(g.weight_decay) == had for n in g.members if decays(n) != had]:
            remarks.differ(
                WEIGHT_DECAY,
                f"Unlike the run so far, {target} {words} {some(moved)}. "
                "--to dcp and --to deepspeed-universal keep the groups.",
            )


def in_two_groups(
    training: Training, decays: Callable[[str], bool], target: str, remarks: Remarks
) -> Training:
    """Gives it a group that decays and one that does not. Its own groups must not be `uneven`."""
    groups = [group for group in training.groups if group.members]
    judge_decay(groups, decays, target, remarks)
    rate = max(group.weight_decay for group in groups)
    halves = (
        replace(
            groups[0],
            members=tuple(n for n in training.members if decays(n) == does),
            weight_decay=rate * does,
        )
        for does in (True, False)
    )
    return replace(training, groups=tuple(halves))


def patterns(names: Sequence[str], everything: Collection[str]) -> list[str]:
    """Writes `*` for the numbers in a name, wherever that takes in no other of `everything`."""
    own = set(names)
    mixed = {_NUMBER.sub("*", name) for name in everything if name not in own}
    return list(dict.fromkeys(name if (glob := _NUMBER.sub("*", name)) in mixed else glob for name in names))


def described(training: Training, everything: Collection[str]) -> str:
    """Lists the groups in order, for the script that has to make the same ones."""
    return "; ".join(
        f"{number}. {group.optimizer} at lr={group.peak_lr:g}, weight_decay={group.weight_decay:g} for "
        + (some(patterns(group.members, everything), 12) or "no parameter")
        for number, group in enumerate(training.groups, 1)
    )
