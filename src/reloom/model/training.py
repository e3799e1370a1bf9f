"""The state of a run: what it takes, beside the weights, to make the next step."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from reloom.errors import ReloomError, some
from reloom.model.optimizers import Optimizer
from reloom.model.remarks import Difference
from reloom.model.schedule import Schedule
from reloom.tensor.dtypes import DType
from reloom.tensor.lazy import Tensor

TRAINING_STATE = "training state"  # The reason for which any of it is left out begins so.

TRAINING_SETTING = Difference(
    "training-setting",
    "With `--optimizer`, the output would go on training with another setting than the run had.",
    "Convert the weights alone, or accept it and give the trainer what the message names.",
)


@dataclass(frozen=True, kw_only=True)
class Group:
    members: tuple[str, ...]
    optimizer: Optimizer
    lr: float  # of the next step
    peak_lr: float  # which the schedule scales
    weight_decay: float  # It is decoupled, but in SGD.
    own: Mapping[str, Any]  # the `settings` of its optimizer
    kernel: Mapping[str, bool] = field(default_factory=dict)  # torch's `fused` and `foreach`

    @property
    def settings(self) -> dict[str, Any]:
        """Gives all that decides the update."""
        rates = {"lr": self.lr, "peak_lr": self.peak_lr, "weight_decay": self.weight_decay}
        return {"optimizer": self.optimizer, **rates, **self.own}


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """The factor by which a run in float16 multiplies its loss, and which it doubles after `window` good steps."""

    scale: float
    good_steps: int = 0
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class Training:
    """A model that has this has the master weights as its `weights`. A weight in no group is frozen."""

    moments: Mapping[str, Mapping[str, Tensor]]  # by kind, then by each member that has that kind
    groups: tuple[Group, ...]
    step: int | None  # Adam's count, which corrects the moments' bias. Other optimizers keep none.
    iteration: int  # the schedule's position; it also counts steps that were skipped
    samples: int | None = None  # consumed so far
    tokens: int | None = None  # likewise
    micro_batch: int | None = None  # the samples in one pass of one rank
    schedule: Schedule | None = None
    megatron_schedule: Mapping[str, Any] = field(default_factory=dict)  # Its own record says more.
    loss_scale: LossScale | None = None
    matrices: frozenset[str] = frozenset()  # Each names a way in which Muon's matrices are not the roles.
    working_dtype: DType | None = None  # of the copy that the run computes with, if it keeps one

    @cached_property
    def members(self) -> Mapping[str, Group]:
        return {name: group for group in self.groups for name in group.members}

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(dict.fromkeys(group.optimizer for group in self.groups if group.members))

    def mapped(self, change: Callable[[str, Tensor], Tensor]) -> "Training":
        """Applies `change` to every moment, with the name of its weight."""
        moments = {
            kind: {name: change(name, t) for name, t in of.items()} for kind, of in self.moments.items()
        }
        return replace(self, moments=moments)

    def taken(self, sources: Mapping[str, str]) -> "Training":
        """Gives each name of `sources` the state and the group of the member that it maps to, if that is one."""
        moments = {
            kind: {new: of[old] for new, old in sources.items() if old in of}
            for kind, of in self.moments.items()
        }
        heirs: dict[str, list[str]] = {}
        for new, old in sources.items():
            heirs.setdefault(old, []).append(new)
        groups = (
            replace(group, members=tuple(new for old in group.members for new in heirs.get(old, ())))
            for group in self.groups
        )
        return replace(self, moments=moments, groups=tuple(groups))

    def only(self, kept: Iterable[str]) -> "Training":
        return self.taken({name: name for name in kept})

    def packed(
        self,
        parameters: Mapping[str, Collection[str]],
        pack: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]],
    ) -> "Training":
        """Keys it by a framework's `parameters`, each of which lists its members. `pack` joins one kind of moment."""
        numbers = {name: number for number, group in enumerate(self.groups) for name in group.members}
        homes: list[list[str]] = [[] for _ in self.groups]
        for name, parts in parameters.items():
            if len(found := {numbers.get(part) for part in parts}) > 1:
                raise ReloomError(f"{name} is one parameter, but the run did not train all its parts alike.")
            if found and (number := found.pop()) is not None:
                homes[number].append(name)
        groups = tuple(replace(g, members=tuple(names)) for g, names in zip(self.groups, homes, strict=True))
        moments = {}
        for kind, of in self.moments.items():
            joined = pack(of)
            moments[kind] = {n: joined[n] for g in groups if kind in g.optimizer.moments for n in g.members}
        return replace(self, moments=moments, groups=groups)

    def state_of(self, name: str) -> dict[str, Tensor]:
        return {kind: self.moments[kind][name] for kind in self.members[name].optimizer.moments}

    def require_optimizers(self, known: Collection[Optimizer], target: str) -> None:
        if others := [each.name for each in self.optimizers if each not in known]:
            raise ReloomError(f"reloom writes no state of {others[0]} for {target}. dcp takes any.")

    def following(self, schedule: Schedule | None) -> "Training":
        """Believes a recorded schedule only if it gives the rates that the groups have."""
        share = schedule.share(self.iteration) if schedule else 0.0
        fits = all(math.isclose(g.lr, g.peak_lr * share, rel_tol=1e-6) for g in self.groups if g.members)
        return replace(self, schedule=schedule if fits else None)

    def differences(self, other: "Training") -> Iterator[tuple[str, Any, Any]]:
        """Compares all but the tensors. Groups count by what they do to each weight, whatever their order."""
        for name in ("step", "iteration", "samples", "tokens"):
            ours, theirs = getattr(self, name), getattr(other, name)
            if ours != theirs and None not in (ours, theirs):
                yield name, ours, theirs
        if self.loss_scale and other.loss_scale and self.loss_scale.scale != other.loss_scale.scale:
            yield "loss scale", self.loss_scale.scale, other.loss_scale.scale
        if self.matrices != other.matrices:
            yield "matrices of Muon", sorted(self.matrices), sorted(other.matrices)
        for name, value in self.megatron_schedule.items() if other.megatron_schedule else ():
            if other.megatron_schedule.get(name) != value:
                yield name, value, other.megatron_schedule.get(name)
        found: dict[tuple[str, Any, Any], list[str]] = {}
        for left, right in ((left, right) for left in self.groups for right in other.groups):
            if shared := sorted(set(left.members) & set(right.members)):
                ours, theirs = left.settings, right.settings
                for name in (name for name in ours if name in theirs and ours[name] != theirs[name]):
                    pair = (
                        each.name if isinstance(each, Optimizer) else each
                        for each in (ours[name], theirs[name])
                    )
                    found.setdefault((name, *pair), []).extend(shared)  # type: ignore[arg-type]
        for (name, ours, theirs), members in found.items():
            yield f"{name} of {some(members, 2)}", ours, theirs
