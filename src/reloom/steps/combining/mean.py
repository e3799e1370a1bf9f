"""The weighted mean, as in model soups and in averages of a run's saves."""

from collections.abc import Sequence

from reloom.steps.combining.base import Group, Linear, Method


def _rules(group: Group, weights: Sequence[float]) -> dict[str, Linear]:
    return dict.fromkeys(group, Linear.mean(weights))


MEAN = Method(summary="the weighted mean", rules=_rules)
