"""Windows of a cached file are read row by row in compiled code."""

import os
import random
import sys

import numpy as np
import pytest

from reloom import ReloomError
from reloom.storage import page_cache
from reloom.storage.local import keeping_files_open
from reloom.storage.location import Location
from reloom.tensor import compiled
from reloom.tensor.stored import stored

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not compiled.library(), reason="It takes Linux and the compiled code."
)


@pytest.fixture
def outcomes(monkeypatch):
    def read_rows(*arguments, real=compiled.read_rows, **keywords):
        found.append(real(*arguments, **keywords))
        return found[-1]

    found = []
    monkeypatch.setattr(compiled, "read_rows", read_rows)
    with page_cache.sparing_the_cache():
        yield found


def saved(folder, draw):
    dtype, offset = np.dtype(draw.choice(["u1", "u2", "u4", "u8"])), draw.randrange(5000)
    shape = draw.randint(1100, 1300), draw.randint(1100, 3000)
    content = draw.randbytes(offset + shape[0] * shape[1] * dtype.itemsize)
    (folder / "file").write_bytes(content)
    values = np.frombuffer(content, dtype, offset=offset).reshape(shape)
    return stored(Location.of(folder / "file"), offset, shape, dtype), values


@pytest.mark.parametrize("seed", range(8))
def test_any_window_and_its_transpose_land_in_their_place(seed, outcomes, tmp_path):
    tensor, values = saved(tmp_path, draw := random.Random(seed))
    for _ in range(4):
        sizes = draw.randint(1, tensor.shape[0]), draw.randint(1024, tensor.shape[1])
        top, left = (draw.randint(0, whole - size) for whole, size in zip(tensor.shape, sizes, strict=True))
        window, wanted = tensor.window((top, left), sizes), values[top:, left:][: sizes[0], : sizes[1]]
        out = np.zeros((sizes[0], sizes[1] + 2), tensor.dtype)
        window.fill(out[:, 1:-1])
        assert np.array_equal(out[:, 1:-1], wanted) and not out[:, [0, -1]].any()
        assert np.array_equal(window.transpose().read(), wanted.T)
    assert outcomes and all(outcomes)


def test_a_file_that_shrinks_meanwhile_is_refused(outcomes, tmp_path):
    tensor, _ = saved(tmp_path, random.Random(0))
    window = tensor.narrow(1, 1, tensor.shape[1])
    with keeping_files_open():
        window.read()
        os.truncate(tmp_path / "file", (tmp_path / "file").stat().st_size - 1)
        with pytest.raises(ReloomError, match="cut short"):
            window.read()
    assert outcomes[0] and not outcomes[-1]


def test_a_file_that_is_not_cached_keeps_its_long_reads(outcomes, tmp_path, monkeypatch):
    tensor, values = saved(tmp_path, random.Random(1))
    monkeypatch.setattr(page_cache, "_cached_pages", lambda _, at, size: bytes(-(-size // 4096)))
    assert np.array_equal(tensor.narrow(1, 1, 1090).read(), values[:, 1:1090]) and not outcomes
