"""`reloom.diff`: every setting and every value of two checkpoints."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from reloom.compare.causes import Cause, Causes
from reloom.compare.drift import Drift, drift_between
from reloom.compare.files import file_differences
from reloom.compare.matching import Keyed, keyed_alike, without_idle_pooler
from reloom.compare.result import Diff, TensorDifference
from reloom.compare.sides import Reading, Side, leave_out, open_sides
from reloom.compare.sweep import failures, windows
from reloom.compare.values import Gap, Measurement, Tolerance
from reloom.errors import ReloomError
from reloom.families.setting_differences import SettingDifference, setting_differences
from reloom.model.model import Model
from reloom.model.source import PathLike
from reloom.opening.checkpoints import Opening
from reloom.storage.local import keeping_files_open
from reloom.storage.threads import in_threads
from reloom.tensor.checks import Check, Duplicate
from reloom.tensor.lazy import Tensor
from reloom.workers.threads import Progress, Threads, checked_workers, default_workers

MAX_EXPLAINED = 1000  # tensors; each may be read again to find its cause


def diff(
    a: PathLike,
    b: PathLike,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    from_: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    base: PathLike | None = None,
    optimizer: bool = False,
    drift: bool = False,
    for_a: Reading | None = None,
    for_b: Reading | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Compares two checkpoints of any layouts. The result's `equal` says whether they are the same model.

    Values agree if |a - b| <= atol + rtol * |b|. `from_`, `config`, `set` and `drop` apply to both
    checkpoints; `for_a` and `for_b` are dicts of the same keywords for one of them. With `optimizer`, the
    master weights stand for the weights, and the rest of the training state must be equal too.

    With `drift`, the result's `drift` says how far B lies from A, and no causes are looked for. `base` is the base
    of an adapter, and with `drift` also the model from which both are measured.
    """
    tolerance = Tolerance(atol, rtol)
    workers = checked_workers(workers)
    warnings: list[str] = []
    both = Reading(from_=from_, config=config, set=set, drop=drop if isinstance(drop, str) else tuple(drop))
    opened = open_sides(
        (a, b), both, (for_a, for_b), warnings, only_compares=True, optimizer=optimizer, base=base
    )
    if base is not None and not drift and not any(model.source.is_adapter for model in opened):
        raise ReloomError("--base is for an adapter, or for --drift.", code="usage")
    sources = [model.source for model in opened]
    (first, idle_in_a), (second, idle_in_b) = without_idle_pooler(*opened), without_idle_pooler(*opened[::-1])
    models = first, second
    left, right = keyed_alike(*models)
    state = _add_training_state(models[0], models[1], left, right) if optimizer else []
    leave_out((left, right), opened, both, (for_a, for_b))
    left.passed_over |= idle_in_a
    right.passed_over |= idle_in_b
    pairs = {name: (t, right.tensors[name]) for name, t in left.tensors.items() if name in right.tensors}
    stored = [
        (letter, check)
        for letter, source in zip("AB", sources, strict=True)
        for check in (*source.checks, *source.thorough_checks)
    ]
    progress = progress or (lambda step, done, total: None)
    threads = Threads(workers, (file for source in sources for file in source.files))
    gaps, damage = _compare(pairs, stored, tolerance, threads, progress)
    moved = _drift(models, (left, right), base, threads, progress) if drift else None
    for source in sources:
        source.require_unchanged()

    differing = [name for name, (x, y) in pairs.items() if x.shape != y.shape or gaps.get(name, Gap()).count]
    causes = _explain(
        Causes(left.tensors, right.tensors),
        [] if drift else differing[:MAX_EXPLAINED],
        gaps,
        workers or default_workers(),
        progress,
    )
    tensors = [_difference(name, left, right, gaps.get(name), causes.get(name)) for name in differing]
    return Diff(
        a=_side(opened[0], left),
        b=_side(opened[1], right),
        atol=atol,
        rtol=rtol,
        compared=len(pairs),
        checks=len(stored),
        largest_error=max((gap.largest for gap in gaps.values()), default=0.0),
        settings=[*state, *setting_differences(*models)],
        tensors=tensors,
        only_in_a=[name for name in left.tensors if name not in pairs],
        only_in_b=[name for name in right.tensors if name not in pairs],
        other_dtype=sum(x.dtype != y.dtype for x, y in pairs.values()),
        damage=damage,
        warnings=warnings,
        files=file_differences(models[0].companions, models[1].companions),
        drift=moved,
    )


def _drift(
    models: tuple[Model, Model],
    keyed: tuple[Keyed, Keyed],
    base: PathLike | None,
    workers: Threads,
    progress: Progress,
) -> Drift:
    everyone, tensors = list(models), [side.tensors for side in keyed]
    if base is not None:
        everyone.append(Opening(is_base=True).model(base))
        tensors.append(keyed_alike(everyone[2], models[0])[0].tensors)
    # A norm counts by its scale, whichever way each side stores it.
    tensors = [
        {**own, **{role: model.tensors[role] for role in model.centred if role in own}}
        for model, own in zip(everyone, tensors, strict=True)
    ]
    return drift_between(everyone, tensors, workers, progress)


def _add_training_state(a: Model, b: Model, left: Keyed, right: Keyed) -> list[SettingDifference]:
    """Returns the differences in all of it but its tensors."""
    assert a.training and b.training
    if (a.structure is None) != (b.structure is None):
        raise ReloomError(f"--optimizer cannot match the two states, since {a.obstacle or b.obstacle}")
    for model, keyed in ((a, left), (b, right)):
        keyed.tensors |= model.moments
        keyed.origins |= {name: model.origins[name.partition(".")[2]] for name in model.moments}
    return [SettingDifference(*found, arithmetic=True) for found in a.training.differences(b.training)]


def _compare(
    pairs: Mapping[str, tuple[Tensor, Tensor]],
    stored: list[tuple[str, Check]],
    tolerance: Tolerance,
    workers: Threads,
    progress: Progress,
) -> tuple[dict[str, Gap], list[str]]:
    """Gives the gap of each pair that is not the same bit for bit, and the complaints of the stored checks."""
    measured: dict[str, list[Measurement]] = {}

    def measure(names: Iterable[str]) -> list[Check]:
        added: list[Check] = []
        for name in names:
            measured[name] = [Measurement(*pair, tolerance, Gap()) for pair in windows(*pairs[name])]
            added += measured[name]
        return added

    # Comparing bits is several times faster than measuring, and stops at the first block that differs.
    comparable = [name for name, (x, y) in pairs.items() if x.shape == y.shape]
    by_bits = [name for name in comparable if pairs[name][0].dtype == pairs[name][1].dtype]
    checks: list[Check] = [check for _, check in stored]
    checks += [Duplicate(*pairs[name], complaint="") for name in by_bits]
    checks += measure(name for name in comparable if pairs[name][0].dtype != pairs[name][1].dtype)
    damage, unequal = {}, set()
    for index, complaint in failures(checks, "Comparing", workers, progress):
        if index < len(stored):
            damage[index] = f"{stored[index][0]}: {complaint}"
        elif index < len(stored) + len(by_bits):
            unequal.add(by_bits[index - len(stored)])  # or unreadable, which measuring will find again
        else:
            raise complaint
    for _, complaint in failures(measure(sorted(unequal)), "Measuring", workers, progress):
        raise complaint
    return {name: _total(parts) for name, parts in measured.items()}, [damage[i] for i in sorted(damage)]


def _total(parts: list[Measurement]) -> Gap:
    total, skipped = Gap(), 0
    for part in parts:
        total.add(part.gap, skipped)
        skipped += part.left.size
    return total


def _explain(
    causes: Causes, names: list[str], gaps: Mapping[str, Gap], workers: int, progress: Progress
) -> dict[str, Cause | None]:
    def explain(name: str) -> Cause | None:
        with keeping_files_open():
            return causes.of(name, gaps.get(name))

    found, done, total = {}, 0, sum(causes.a[name].nbytes for name in names)
    for name, cause in in_threads(explain, names, workers):
        found[name] = cause
        done += causes.a[name].nbytes
        progress("Explaining", done, total)
    return found


def _difference(
    name: str, left: Keyed, right: Keyed, gap: Gap | None, cause: Cause | None
) -> TensorDifference:
    a, b = left.tensors[name], right.tensors[name]
    difference = TensorDifference(
        name=name,
        stored_as=(left.origins[name], right.origins[name]),
        shapes=(a.shape, b.shape),
        dtypes=(a.dtype.name, b.dtype.name),
        cause=cause,
    )
    if gap is None or gap.first is None:
        return difference
    return replace(
        difference,
        count=gap.count,
        largest_error=gap.largest,
        first_position=tuple(map(int, np.unravel_index(gap.first, a.shape))),
        first_values=gap.first_values,
    )


def _side(model: Model, keyed: Keyed) -> Side:
    side = Side.of(model)
    return replace(side, left_out=side.left_out | keyed.passed_over)
