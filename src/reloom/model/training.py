"""The state of a run that Adam trains: what it takes, beside the weights, to make the next step."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from reloom.errors import ReloomError, some
from reloom.model.remarks import Difference, Remarks
from reloom.tensor.dtypes import DType
from reloom.tensor.lazy import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")
TRAINING_STATE = "training state"  # The reason for which any of it is left out begins so.

WEIGHT_DECAY = Difference(
    "weight-decay",
    "The target decides for itself which weights decay, and would decay others than the run did.",
    "Convert to `dcp` or `deepspeed-universal`, which keep the run's groups.",
)
TRAINING_SETTING = Difference(
    "training-setting",
    "With `--optimizer`, the output would go on training with another setting than the run had.",
    "Convert the weights alone, or accept it and give the trainer what the message names.",
)


@dataclass(frozen=True, kw_only=True)
class Group:
    members: tuple[str, ...]
    lr: float  # of the next step
    peak_lr: float  # which the schedule scales
    betas: tuple[float, float]
    eps: float
    weight_decay: float  # decoupled, as in AdamW

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "members"}


@dataclass(frozen=True, kw_only=True)
class Training:
    """A model that has this has the master weights as its `weights`. A weight in no group is not trained."""

    moments: Mapping[str, Mapping[str, Tensor]]  # for each of MOMENTS, keyed as the weights are
    groups: tuple[Group, ...]
    step: int  # Adam's count, which corrects the moments' bias
    iteration: int  # the schedule's position; it also counts steps that were skipped
    samples: int | None = None  # consumed so far
    schedule: Mapping[str, Any] = field(default_factory=dict)  # its shape, which only Megatron records
    working_dtype: DType | None = None  # of the copy that the run computes with, if it keeps one

    @property
    def members(self) -> Mapping[str, Tensor]:
        return self.moments[MOMENTS[0]]

    def renamed(self, names: Mapping[str, str]) -> "Training":
        """Members that have no new name are left out."""
        moments = {k: {names[n]: t for n, t in of.items() if n in names} for k, of in self.moments.items()}
        groups = (replace(g, members=tuple(names[n] for n in g.members if n in names)) for g in self.groups)
        return replace(self, moments=moments, groups=tuple(groups))

    def only(self, kept: Collection[str]) -> "Training":
        return self.renamed({name: name for name in kept})

    def require(self, wanted: Collection[str], target: str) -> None:
        if lacking := [name for name in wanted if name not in self.members]:
            raise ReloomError(
                f"The optimizer has no state for {some(lacking)}, and {target} needs it for every parameter."
            )

    def regrouped(self, decays: Callable[[str], bool], target: str, remarks: Remarks) -> "Training":
        """Puts it in the two groups of a framework that decides for itself which weights decay."""
        groups = [group for group in self.groups if group.members]
        rates = {group.weight_decay for group in groups} - {0.0}
        uneven = [
            name
            for name, value in groups[0].settings.items()
            if name != "weight_decay" and any(group.settings[name] != value for group in groups)
        ]
        if uneven := uneven + ["weight_decay"] * (len(rates) > 1):
            raise ReloomError(
                f"The run's parameter groups differ in {some(uneven)}, and {target} has one value for all. "
                "dcp and deepspeed-universal keep the groups as they are."
            )
        rate = max(rates, default=0.0)
        for had, words in ((True, "does not decay"), (False, "decays")):
            moved = [n for g in groups if bool(g.weight_decay) == had for n in g.members if decays(n) != had]
            if moved and rate:
                remarks.differ(
                    WEIGHT_DECAY,
                    f"Unlike the run so far, {target} {words} {some(moved)}. "
                    "--to dcp and --to deepspeed-universal keep the groups.",
                )
        return replace(
            self,
            groups=tuple(
                replace(
                    groups[0],
                    members=tuple(name for name in self.members if decays(name) == does),
                    weight_decay=rate * does,
                )
                for does in (True, False)
            ),
        )

    def differences(self, other: "Training") -> Iterator[tuple[str, Any, Any]]:
        """Compares all but the tensors. Groups count by what they do to each weight, whatever their order."""
        for name in ("step", "iteration", "samples"):
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs and None not in (ours, theirs):
                yield name, ours, theirs
        if self.schedule and other.schedule:
            for name, value in self.schedule.items():
                if other.schedule.get(name) != value:
                    yield name, value, other.schedule.get(name)
        found: dict[tuple[str, Any, Any], list[str]] = {}
        for left, right in ((left, right) for left in self.groups for right in other.groups):
            if shared := sorted(set(left.members) & set(right.members)):
                for name, value in left.settings.items():
                    if value != right.settings[name]:
                        found.setdefault((name, value, right.settings[name]), []).extend(shared)
        for (name, ours, theirs), members in found.items():
            yield f"{name} of {some(members, 2)}", ours, theirs
