"""The exponential average. It starts at the first source, and each later one makes up `1 - decay` of it."""

from collections.abc import Sequence

from reloom.steps.combining.base import Group, Linear, Method


def _rules(group: Group, weights: Sequence[float], decay: float) -> dict[str, Linear]:
    shares = [decay**age * (1 - decay) for age in reversed(range(len(weights)))]
    shares[0] = decay ** (len(weights) - 1)
    return dict.fromkeys(group, Linear.mean([a * b for a, b in zip(shares, weights, strict=True)]))


EMA = Method(summary="the exponential average", rules=_rules, options={"decay": 0.8})
