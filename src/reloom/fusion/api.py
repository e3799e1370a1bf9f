"""What users call: fuse, unfuse, and the two questions about them."""

from collections import Counter
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from reloom.errors import ReloomError, some
from reloom.fusion.override import override_of, remove_override
from reloom.fusion.plan import Plan
from reloom.fusion.stack import LayerForward
from reloom.fusion.table import refusal

Model = TypeVar("Model", bound=nn.Module)

# Set on the module that `fuse` was given: what the plan left alone, by name, with the reasons.
_LEFT = "_reloom_left"


def fuse(model: Model, *, skip_padding: bool | None = None) -> Model:
    """Speeds up a transformers model, or a module that holds some, in place, and returns it.

    The fast path applies in eval mode when no gradient is needed; otherwise the stock code runs. Encoders
    skip padding and leave zeros there, unless the model is known to read it. `skip_padding` overrules that
    choice. If the model is refused, with `ReloomError`, it is unchanged.
    """
    plan = Plan.of(model, skip_padding)
    unfuse(model)
    for override in plan.overrides.values():
        override.install()
    vars(model)[_LEFT] = plan.left
    return model


def unfuse(model: Model) -> Model:
    """Undoes `fuse` in place, frees the packed weights, and returns the model."""
    for module in model.modules():
        remove_override(module)
        vars(module).pop(_LEFT, None)
    return model


@dataclass(frozen=True)
class Verdict:
    """True if fusing would succeed. Otherwise `reason` says why not."""

    reason: str | None

    def __bool__(self) -> bool:
        return self.reason is None


def can_fuse(model: str | nn.Module) -> Verdict:
    """Whether a model type, such as "bert", or this very model can be fused."""
    if isinstance(model, str):
        return Verdict(refusal(model))
    try:
        Plan.of(model, None)
    except ReloomError as error:
        return Verdict(str(error))
    return Verdict(None)


@dataclass(frozen=True)
class FusionReport:
    """By module name: what each fused module became, and why each of the others runs its stock code."""

    fused: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for title, entries in (("fused", self.fused), ("left", self.left)):
            for text, count in Counter(entries.values()).items():
                names = (name or "the model" for name, each in entries.items() if each == text)
                lines.append(f"{title} {count}: {text} ({some(names, 2)})")
        return "\n".join(lines) or "nothing is fused"


def fusion_report(model: nn.Module) -> FusionReport:
    """What is fused in `model` now, and what is left."""
    report = FusionReport({}, {})
    for name, module in model.named_modules():
        for inner, why in vars(module).get(_LEFT, {}).items():
            report.left[f"{name}.{inner}".strip(".")] = why
        override = override_of(module)
        if isinstance(override, LayerForward) and (why := override.obstacle() or override.watch.obstacle()):
            report.left[name] = why
        elif override is not None:
            report.fused[name] = override.description
    return report
