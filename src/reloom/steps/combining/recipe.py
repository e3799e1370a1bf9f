"""The methods of merging, and the checks of what the user asked of one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reloom.errors import ReloomError
from reloom.steps.combining.base import Method
from reloom.steps.combining.dare import DARE
from reloom.steps.combining.ema import EMA
from reloom.steps.combining.mean import MEAN
from reloom.steps.combining.slerp import SLERP
from reloom.steps.combining.task_arithmetic import TASK_ARITHMETIC
from reloom.steps.combining.ties import TIES

METHODS = {
    "mean": MEAN,
    "ema": EMA,
    "slerp": SLERP,
    "task-arithmetic": TASK_ARITHMETIC,
    "ties": TIES,
    "dare": DARE,
}
MAX_SOURCES = 1000
_LARGEST = 1e30  # of a weight, which is kept in float32

_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "decay": ("above 0 and below 1", lambda value: 0 < value < 1),
    "density": ("above 0 and at most 1", lambda value: 1e-9 < value <= 1),
    "scale": ("a finite number", math.isfinite),
    "seed": ("a whole number", lambda value: isinstance(value, int)),
}


@dataclass(frozen=True)
class Recipe:
    name: str
    weights: tuple[float, ...]
    options: Mapping[str, float]

    @property
    def method(self) -> Method:
        return METHODS[self.name]

    @classmethod
    def of(cls, name: str, count: int, weights: str | Sequence[float] | None, **options: Any) -> "Recipe":
        if (method := METHODS.get(name := name.lower().replace("_", "-"))) is None:
            raise _usage(f"--method {name} is not one of {', '.join(METHODS)}.")
        least = 1 if method.against_base else 2
        if not least <= count <= MAX_SOURCES or method.sources not in (None, count):
            takes = method.sources or f"{least} to {MAX_SOURCES:,}"
            hint = " --last N takes them from a run's saves." if count == 1 else ""
            raise _usage(f"--method {name} takes {takes} sources, not {count:,}.{hint}")
        given = {key: value for key, value in options.items() if value is not None}
        for key, value in given.items():
            if key not in method.options:
                takers = " or ".join(other for other in METHODS if key in METHODS[other].options)
                raise _usage(f"--{key} has no meaning for --method {name}; it applies to {takers}.")
            if not isinstance(value, int | float) or not _RANGES[key][1](value):
                raise _usage(f"--{key} must be {_RANGES[key][0]}, not {value}.")
        return cls(name, _weights(weights, count, method), {**method.options, **given})


def _weights(given: str | Sequence[float] | None, count: int, method: Method) -> tuple[float, ...]:
    if given is None:
        return (1.0,) * count
    try:
        weights = tuple(map(float, given.replace(",", " ").split() if isinstance(given, str) else given))
    except (TypeError, ValueError):
        raise _usage(f"--weights {given} is not a list of numbers such as 1,2,5.") from None
    if len(weights) != count:
        raise _usage(f"--weights has {len(weights):,} numbers, and there are {count:,} sources.")
    if not all(abs(weight) < _LARGEST for weight in weights):
        raise _usage("--weights must be finite numbers.")
    if method.normalises and sum(weights) <= max(1 / _LARGEST, 1e-6 * sum(map(abs, weights))):
        raise _usage("This method divides by the sum of --weights, so that must be above 0.")
    return weights


def _usage(message: str) -> ReloomError:
    return ReloomError(message, code="usage")
