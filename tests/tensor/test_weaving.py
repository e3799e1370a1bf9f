"""Strided views, held to numpy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOAT64
from reloom.tensor.lazy import Mosaic
from reloom.tensor.stored import from_array
from reloom.tensor.weaving import unweave, weave


def values(rows, columns, start=0):
    return np.arange(start, start + rows * columns, dtype=np.float32).reshape(rows, columns)


def lazy(array, transposed):
    return from_array(array.T.copy()).transpose() if transposed else from_array(array)


def assert_reads_as(tensor, wanted, data):
    starts = [data.draw(st.integers(0, size - 1)) for size in wanted.shape]
    sizes = [
        data.draw(st.integers(1, size - start)) for size, start in zip(wanted.shape, starts, strict=True)
    ]
    part = wanted[starts[0] : starts[0] + sizes[0], starts[1] : starts[1] + sizes[1]]
    assert np.array_equal(tensor.read(), wanted)
    assert np.array_equal(tensor.window(tuple(starts), tuple(sizes)).read(), part)
    assert np.array_equal(
        cast(tensor, FLOAT64, "t").window(tuple(starts), tuple(sizes)).transpose().read(), part.T
    )


# 9,000 columns make a row long enough to be read by itself.
SHAPES = (
    st.lists(st.integers(1, 3), min_size=2, max_size=3),
    st.sampled_from([2, 17, 40]),
    st.sampled_from([3, 9000]),
)


@settings(max_examples=60, deadline=None)
@given(*SHAPES, st.booleans(), st.data())
def test_woven_rows(runs, turns, columns, transposed, data):
    parts = [values(run * turns, columns, 2_000_000 * n) for n, run in enumerate(runs)]
    wanted = np.concatenate([part.reshape(turns, -1, columns) for part in parts], 1).reshape(-1, columns)
    assert_reads_as(weave([lazy(part, transposed) for part in parts], turns), wanted, data)


@settings(max_examples=60, deadline=None)
@given(*SHAPES, st.booleans(), st.data())
def test_picked_rows(runs, turns, columns, transposed, data):
    whole = values(sum(runs) * turns, columns)
    wanted = np.split(whole.reshape(turns, -1, columns), np.cumsum(runs)[:-1], 1)
    for part, rows in zip(
        unweave(lazy(whole, transposed), [run * turns for run in runs], turns), wanted, strict=True
    ):
        assert_reads_as(part, rows.reshape(-1, columns), data)


@pytest.mark.parametrize("transposed", [False, True])
def test_many_turns_make_no_tiles_and_weave_back_to_the_source(transposed):
    whole = lazy(values(5760, 4), transposed)
    parts = unweave(whole, [2880, 2880], 2880)
    assert not any(isinstance(part, Mosaic) for part in parts)
    assert weave(parts, 2880) == whole != weave(parts[::-1], 2880)
