"""The groups that MaxText's flags amount to, once its scales are taken out of the weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reloom.layouts.maxtext.flags import Flags
from reloom.layouts.maxtext.folds import Folds
from reloom.layouts.maxtext.names import Parameter
from reloom.layouts.optimizers import muon
from reloom.model.optimizers import ADAMW, MUON, Optimizer
from reloom.model.patterns import Patterns
from reloom.model.remarks import Difference
from reloom.model.training import Group, Training

OPTAX_MUON = Difference(
    "optax-muon",
    "MaxText's Muon corrects its average for bias, and its Adam beside it has Nesterov's term. No other trainer's do.",
    "Accept it to go on from the same averages with the target's update.",
)
OPTAX_MUON_TEXT = (
    "In a run with Muon, MaxText gives Nesterov's term to Adam too, and corrects Muon's average for bias, which "
    "tells in the first hundred steps. The trainers of torch do neither."
)


def path_of(parameter: Parameter) -> str:
    return parameter.name.replace(".", "/")


def with_factor(group: Group, factor: float) -> Group:
    """An update ignores the scale of its gradient, so a weight that is `factor` times as large needs such a rate."""
    if factor == 1:
        return group
    own = {**group.own, **({"eps": group.own["eps"] / factor} if "eps" in group.own else {})}
    return replace(
        group,
        lr=group.lr * factor,
        peak_lr=group.peak_lr * factor,
        weight_decay=group.weight_decay / factor,
        own=own,
    )


def groups_of(
    trained: Sequence[tuple[Parameter, Optimizer]], flags: Flags, lr: float, folds: Folds
) -> tuple[Group, ...]:
    """The groups into which no scale is folded come first."""
    has_muon = any(optimizer is MUON for _, optimizer in trained)
    mask = Patterns(
        "adamw_mask", {f".*(?:{pattern}).*": False for pattern in flags["adamw_mask"]}, "The run's"
    )
    members: dict[tuple[bool, float, bool, bool], list[str]] = {}
    for parameter, optimizer in trained:
        decays = has_muon or mask.first_for(path_of(parameter), True)
        for role in parameter.roles:
            factor = folds.factors.get(role, 1.0)
            members.setdefault((factor != 1, factor, optimizer is not MUON, not decays), []).append(role)
    plain, groups = _plain_groups(flags, lr), []
    for (_, factor, is_adams, is_spared), roles in sorted(members.items()):
        group = plain[ADAMW if is_adams else MUON]
        decay = 0.0 if is_spared else group.weight_decay
        groups.append(with_factor(replace(group, members=tuple(roles), weight_decay=decay), factor))
    return tuple(groups)


def _plain_groups(flags: Flags, lr: float) -> Mapping[Optimizer, Group]:
    rms = flags["muon_consistent_rms"]
    own = {"betas": (flags["adam_b1"], flags["adam_b2"]), "eps": flags["adam_eps"]}
    adam = Group(
        members=(),
        optimizer=ADAMW,
        lr=lr,
        peak_lr=flags["learning_rate"],
        weight_decay=flags["adam_weight_decay"],
        own=own,
    )
    own = {"momentum": flags["muon_beta"], "nesterov": True, "coefficients": (muon.JORDANS,) * 5}
    own |= {"scale": muon.SPECTRAL if rms else muon.SHAPE, "factor": rms or 1.0}
    return {
        ADAMW: adam,
        MUON: replace(adam, optimizer=MUON, weight_decay=flags["muon_weight_decay"], own=own),
    }


def matrices(training: Training, is_by_head: bool) -> frozenset[str]:
    return muon.heads(training, "MaxText") if is_by_head else frozenset()
