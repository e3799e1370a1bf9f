"""Index arithmetic on boxes: a start and a size on each axis."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from math import prod
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[Shape, Shape]


@lru_cache(maxsize=1024)  # which also lets tensors of one shape share the tuple
def dense_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def slices(starts: Shape, sizes: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def cover(shape: Shape, start: int, stop: int, most: int) -> Iterator[Box]:
    """Gives boxes of at most `most` elements that, in order, are elements `start` to `stop` in row-major order."""
    if not shape:
        yield from [((), ())] * (stop - start)
        return
    strides = dense_strides(shape)
    while start < stop:
        room = min(most, stop - start)
        axis = next(axis for axis, stride in enumerate(strides) if stride <= room and start % stride == 0)
        starts = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        count = min(room // strides[axis], shape[axis] - starts[axis])
        yield starts, (1,) * axis + (count, *shape[axis + 1 :])
        start += count * strides[axis]


def tile_exactly(shape: Shape, boxes: Iterable[Box]) -> bool:
    """Tells whether `boxes` cover `shape` with no gap, overlap or overhang.

    They do exactly when their corners, signed by parity, cancel down to those of the whole.
    That takes linear time, where comparing each pair would not.
    """
    signs = [prod(choice) for choice in product((1, -1), repeat=len(shape))]
    corners: Counter[Shape] = Counter()
    for weight, group in ((1, boxes), (-1, [((0,) * len(shape), shape)])):
        for starts, sizes in group:
            ends = [(start, start + size) for start, size in zip(starts, sizes, strict=True)]
            for corner, sign in zip(product(*ends), signs, strict=True):
                corners[corner] += weight * sign
    return not any(corners.values())
