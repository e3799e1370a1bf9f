"""`diff --drift`: how far a model moved, by layer and by kind of tensor."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from reloom.compare.heat_map import heat_map
from reloom.compare.sweep import TASK_BYTES
from reloom.errors import ReloomError
from reloom.model.model import Model
from reloom.model.token_matching import Vocabulary
from reloom.storage.local import keeping_files_open
from reloom.tensor.boxes import cover
from reloom.tensor.combined import blocks_at, places_in
from reloom.tensor.dtypes import FLOAT64, Array
from reloom.tensor.gathered import Choice
from reloom.tensor.lazy import Tensor
from reloom.tensor.read_ahead import reading
from reloom.workers.threads import Demand, Progress, Threads, spread

OUTSIDE = "outside"  # It stands for the layer of a tensor that is in none.
_IN_A_LAYER = re.compile(r"(.*?\.[0-9]+)\.(.*)")
_STEP = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Movement:
    """Lengths are Euclidean, over all the values together. One that would divide by zero is None."""

    values: int
    relative_norm: float | None  # |B - A| / |A|
    cosine: float | None  # between A and B
    changed: float  # the share of the values that differ
    # With a base, these are |A - base| / |base|, the same for B, and the cosine between the two changes.
    a_from_base: float | None = None
    b_from_base: float | None = None
    cosine_of_changes: float | None = None


@dataclass(frozen=True, kw_only=True)
class Drift:
    total: Movement
    by_layer: dict[str, Movement]
    by_kind: dict[str, Movement]
    cells: dict[str, dict[str, Movement]]  # by layer, and then by kind
    rows_compared: dict[str, int]  # of each tensor whose vocabulary was resized or reordered
    not_compared: list[str]  # Their shapes differ, or the base lacks them.

    def svg(self) -> str:
        """Gives a heat map of `cells`. It needs the `plot` extra."""
        return heat_map(
            {
                layer: {kind: each.relative_norm for kind, each in row.items()}
                for layer, row in self.cells.items()
            }
        )


class _Part(NamedTuple):
    name: str
    sides: Sequence[Tensor]  # A, B and perhaps the base


def drift_between(
    models: Sequence[Model], tensors: Sequence[Mapping[str, Tensor]], workers: Threads, progress: Progress
) -> Drift:
    """The first two models are A and B, and a third is their base."""
    shared = {
        name: [side[name] for side in tensors] for name in tensors[0] if all(name in t for t in tensors)
    }
    matched = _on_shared_tokens(models, shared)
    fitting = {
        name: sides for name, sides in (shared | matched).items() if len({s.shape for s in sides}) == 1
    }
    if not fitting:
        raise ReloomError("No tensor has one shape in all of these models, so there is no drift to measure.")
    parts = [
        _Part(name, [side.window(*box) for side in sides])
        for name, sides in fitting.items()
        for box in cover(sides[0].shape, 0, sides[0].size, TASK_BYTES // 4)
    ]
    found, done, total = {}, 0, sum(part.sides[0].nbytes for part in parts)
    for (number, part), sums in spread(_sums, list(enumerate(parts)), workers, _demand):
        found[number], done = sums, done + part.sides[0].nbytes
        progress("Measuring drift", done, total)
    cells: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros(9))
    for number, part in enumerate(parts):
        cells[_layer_and_kind(part.name)] += found[number]

    def summed(key: Callable[[tuple[str, str]], str]) -> dict[str, Movement]:
        groups = defaultdict(list)
        for cell, sums in cells.items():
            groups[key(cell)].append(sums)
        return {name: _movement(group, len(models) > 2) for name, group in groups.items()}

    by_layer = summed(lambda cell: cell[0])
    in_layers: dict[str, dict[str, Movement]] = {layer: {} for layer in by_layer}
    for (layer, kind), sums in cells.items():
        in_layers[layer][kind] = _movement([sums], len(models) > 2)
    return Drift(
        total=_movement(cells.values(), len(models) > 2),
        by_layer=by_layer,
        by_kind=summed(lambda cell: cell[1]),
        cells=in_layers,
        rows_compared={name: sides[0].shape[0] for name, sides in matched.items() if name in fitting},
        not_compared=[name for name in tensors[0] if name in tensors[1] and name not in fitting],
    )


def _on_shared_tokens(models: Sequence[Model], shared: Mapping[str, list[Tensor]]) -> dict[str, list[Tensor]]:
    """Cuts each table to the tokens that all sides have. They are found by their text, or else by their ids."""
    configs = [model.hf_config() for model in models]
    sizes: list[Any] = [
        config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size") for config in configs
    ]
    texts = [model.tokens.texts for model in models]
    are_reordered = all(texts) and any(
        t.get(n, text) != text for t in texts[1:] for n, text in texts[0].items()
    )
    if not all(type(size) is int for size in sizes) or (len(set(sizes)) == 1 and not are_reordered):
        return {}
    ids: list[Mapping[int, int]] = [{n: n for n in range(min(sizes))}] * len(models)
    if are_reordered:
        ids = [Vocabulary(models[0].tokens).ids_in(Vocabulary(model.tokens)) for model in models]
    kept = [
        n
        for n in sorted(ids[0])
        if all(own.get(n, size) < size for own, size in zip(ids, sizes, strict=True))
    ]
    choices = [Choice.of([[own[n]] for n in kept], 1) for own in ids]
    return {
        name: [choice.applied(side, name) for choice, side in zip(choices, sides, strict=True)]
        for name, sides in shared.items()
        if kept and [side.shape[:1] for side in sides] == [(size,) for size in sizes] and _is_a_table(name)
    }


def _is_a_table(name: str) -> bool:
    return bool(
        re.search(r"embed|words|wte|shared\.weight|lm_head|predictions|vocab|output_projection|tid", name)
    )


def _layer_and_kind(name: str) -> tuple[str, str]:
    """All experts of a layer are one kind."""
    layer, rest = found.groups() if (found := _IN_A_LAYER.fullmatch(name)) else (OUTSIDE, name)
    return layer, re.sub(r"\.[0-9]+(?=\.)", "", rest).removesuffix(".weight")


def _demand(task: tuple[int, _Part]) -> Demand:
    return Demand.of(task[1].sides[0].nbytes, task[1].sides)


def _sums(task: tuple[int, _Part]) -> Array:
    sides, sums = task[1].sides, np.zeros(9)
    with keeping_files_open(), reading(lambda: sides), np.errstate(all="ignore"):
        for place in places_in(sides):
            blocks = [block.reshape(-1) for block in blocks_at(sides, place)]
            for start in range(0, len(blocks[0]), _STEP):
                a, b, *bases = (block[start : start + _STEP].astype(FLOAT64) for block in blocks)
                change = b - a
                sums[:5] += np.array([len(a), np.count_nonzero(a != b), a @ a, b @ b, change @ change])
                for base in bases:
                    a, b = a - base, b - base
                    sums[5:] += base @ base, a @ a, b @ b, a @ b
    return sums


def _movement(group: Iterable[Array], has_base: bool) -> Movement:
    count, changed, a, b, change, base, from_a, from_b, both = map(float, sum(group, np.zeros(9)))

    def over_root(value: float, square: float) -> float | None:
        return value / math.sqrt(square) if square else None

    return Movement(
        values=int(count),
        relative_norm=over_root(math.sqrt(change), a),
        cosine=over_root((a + b - change) / 2, a * b),
        changed=changed / (count or 1),
        a_from_base=over_root(math.sqrt(from_a), base) if has_base else None,
        b_from_base=over_root(math.sqrt(from_b), base) if has_base else None,
        cosine_of_changes=over_root(both, from_a * from_b) if has_base else None,
    )
