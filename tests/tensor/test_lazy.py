"""Lazy tensors against numpy, over seeded random chains of operations."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reloom.storage.location import InMemory, Location
from reloom.tensor.boxes import cover, slices, tile_exactly
from reloom.tensor.computed import affine, cast
from reloom.tensor.dtypes import FLOAT32, FLOAT64
from reloom.tensor.lazy import concat, stack
from reloom.tensor.stored import Deferred, from_array, stored, strided

SHAPES = st.lists(st.integers(1, 6), min_size=1, max_size=3).map(tuple)
SEEDED = settings(max_examples=600, derandomize=True, deadline=None, database=None)


def fresh(draw, shape, dtype):
    """Values stored with their axes in any order."""
    order = draw(st.permutations(range(len(shape))))
    memory = (np.arange(math.prod(shape)) + draw(st.integers(0, 99))).astype(dtype)
    array = memory.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return strided(InMemory(b"abc" + memory.tobytes()), 3, memory.nbytes, shape, strides, array.dtype), array


def step(draw, tensor, array):
    axis = draw(st.integers(0, array.ndim - 1))
    start = draw(st.integers(0, array.shape[axis] - 1))
    stop = draw(st.integers(start + 1, array.shape[axis]))
    part = np.take(array, range(start, stop), axis)
    match draw(
        st.sampled_from(["narrow", "split", "concat", "stack", "unstack", "T", "reshape", "pad", "compute"])
    ):
        case "narrow":
            return tensor.narrow(axis, start, stop), part
        case "split":
            return tensor.split([start, stop - start, array.shape[axis] - stop], axis)[1], part
        case "concat":
            other, values = fresh(draw, part.shape, array.dtype)
            return concat([other, tensor], axis), np.concatenate([values, array], axis)
        case "stack" if array.ndim < 4:
            other, values = fresh(draw, array.shape, array.dtype)
            return stack([tensor, other]), np.stack([array, values])
        case "unstack" if array.ndim > 1:
            return tensor.unstack()[start % len(array)], array[start % len(array)]
        case "T" if array.ndim == 2:
            return tensor.transpose(), array.T
        case "reshape":
            rows = draw(st.sampled_from([n for n in range(1, array.size + 1) if array.size % n == 0]))
            shape = draw(
                st.sampled_from([(rows, array.size // rows), (array.size,), (rows, 1, array.size // rows)])
            )
            return tensor.reshape(shape), array.reshape(shape)
        case "pad":
            return tensor.pad_rows(len(array) + 2), np.concatenate([array, np.zeros_like(array[[0, 0]])])
        case "compute":
            wide = FLOAT64 if array.dtype == FLOAT32 else FLOAT32
            return cast(affine(tensor, "x", 2.0, 1.0), wide, "x"), (array * 2 + 1).astype(wide)
    return tensor, array


@SEEDED
@given(st.data())
def test_any_chain_of_operations_matches_numpy(data):
    tensor, array = fresh(data.draw, data.draw(SHAPES), FLOAT32)
    for _ in range(data.draw(st.integers(1, 7))):
        tensor, array = step(data.draw, tensor, array)
    np.testing.assert_array_equal(tensor.read(), array, strict=True)
    start = data.draw(st.integers(0, array.size - 1))
    stop = data.draw(st.integers(start + 1, array.size))
    blocks = [block.copy() for block in tensor.blocks(start, stop, data.draw(st.integers(1, 50)))]
    np.testing.assert_array_equal(np.concatenate(blocks), array.reshape(-1)[start:stop])


@pytest.mark.parametrize("shape", [(700, 1300), (3, 600_000), (90, 20_000)])
def test_large_transposes_and_column_cuts(shape, tmp_path):
    array = np.random.default_rng(0).integers(0, 60000, shape, dtype=np.uint16)
    (tmp_path / "data").write_bytes(array.tobytes())
    tensor = stored(Location.of(tmp_path / "data"), 0, shape, array.dtype)
    np.testing.assert_array_equal(tensor.transpose().read(), array.T)
    for count in (2, 10):
        np.testing.assert_array_equal(
            tensor.chunk(count, axis=1)[1].read(), np.split(array, count, axis=1)[1]
        )


@SEEDED
@given(st.data())
def test_strips_of_one_matrix_in_any_order(data):
    columns = data.draw(st.sampled_from([9, 40, 20_000]))
    array = np.arange(5 * columns, dtype=np.float32).reshape(5, columns)
    plain = from_array(array)
    whole = data.draw(st.sampled_from([plain, Deferred(plain.shape, plain.dtype, lambda: plain, (0, 0))]))
    strips, values = [], []
    for _ in range(data.draw(st.integers(2, 6))):
        top, left, scale = (data.draw(st.integers(*ends)) for ends in ((0, 2), (0, columns - 1), (1, 2)))
        width = data.draw(st.integers(1, columns - left))
        strip = whole.window((top, left), (3, width)).transpose()
        strips.append(affine(strip, "x", scale) if scale > 1 else strip)
        values.append(array[top : top + 3, left : left + width].T * scale)
    np.testing.assert_array_equal(stack([concat(strips)]).read()[0], np.concatenate(values))


def test_a_scalar():
    tensor = cast(from_array(np.array(2.5, np.float32)), FLOAT64, "x")
    assert [block.tolist() for block in tensor.blocks()] == [[2.5]]


@SEEDED
@given(st.data())
def test_tiling_is_exact_only_if_each_element_is_covered_once(data):
    shape = data.draw(SHAPES)
    boxes = list(cover(shape, 0, math.prod(shape), data.draw(st.integers(1, 20))))
    boxes = data.draw(st.lists(st.sampled_from(boxes), max_size=2)) + boxes[data.draw(st.integers(0, 2)) :]
    covered = np.zeros(shape, int)
    for box in boxes:
        covered[slices(*box)] += 1
    assert tile_exactly(shape, boxes) == (covered == 1).all()
