"""The settings by which two structures compute different things."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Any, TypeAlias

from reloom.model.blocks.base import declaration
from reloom.model.layering import PLACES, PREDICTED, PerLayer
from reloom.model.rope import effective_scaling
from reloom.model.structure import Structure

Differences: TypeAlias = dict[str, tuple[Any, Any]]

_EXACT = 1e-12  # A layout whose settings are in float32 compares them with a wider tolerance.


def differences(this: Structure, that: Structure, tolerance: float = _EXACT) -> Differences:
    """Gives each with this value and that, as plain data. A setting that differs between layers is a list."""
    mine, theirs = _effective(this), _effective(that)
    pairs = {name: (_value(mine, name), _value(theirs, name)) for name in mine | theirs}
    pairs |= {key: (this.other.get(key), that.other.get(key)) for key in {**this.other, **that.other}}
    return {name: pair for name, pair in pairs.items() if not same(*pair, tolerance)}


def plain_settings(structure: Structure) -> dict[str, Any]:
    return {name: _plain(name, value) for name, value in structure.used.items()}


def _effective(structure: Structure) -> dict[str, Any]:
    settings = plain_settings(structure)
    settings.pop("ngram_parts", None)  # It only says how a table is stored.
    kinds = {scaling["rope_type"] for scaling in structure.each("rope_scaling") if scaling}
    if structure["positions"] != "learned" and not kinds & {"dynamic", "longrope"}:
        settings["max_positions"] = None
    if "lm_head" not in structure.parts:
        settings["tied"] = settings["scaled_logits"] = None
    return settings


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, PerLayer):
        return [None if inner is ... else _plain(name, inner) for inner in value.values]
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, frozenset):
        return sorted(value)
    return effective_scaling(value) if name == "rope_scaling" else value


def _value(settings: Mapping[str, Any], name: str) -> Any:
    if name in settings or name in PLACES or name.startswith(PREDICTED):
        return settings.get(name)
    return declaration(name).default


def same(left: Any, right: Any, tolerance: float = _EXACT) -> bool:
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same(left[key], right[key], tolerance) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(
            same(a, b, tolerance) for a, b in zip(left, right, strict=True)
        )
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, rel_tol=tolerance)
    return bool(left == right)


def describe_losses(losses: Mapping[str, tuple[Any, Any]]) -> str:
    """Gives indented lines for a refusal, from the differences between a model and the nearest that a target has."""
    return "".join(
        f"\n  {name} is {_shown(wanted)}, "
        + ("which has no counterpart" if got is None else f"but would become {_shown(got)}")
        for name, (wanted, got) in losses.items()
    )


def _shown(value: Any) -> str:
    if not isinstance(value, list) or len(value) < 8:
        return repr(value)
    runs = [(item, len(list(run))) for item, run in groupby(value)]
    shown = [f"{count} x {item!r}" for item, count in runs[:6]] + ["..."] * (len(runs) > 6)
    return f"[{', '.join(shown)}]"
