"""Megatron fills the gaps of a bucket with uninitialised memory, which must not be taken for a parameter."""

import numpy as np
import pytest

from reloom.layouts.megatron.optimizer.buffers import locate
from reloom.model.ledger import Ledger
from reloom.tensor.stored import from_array


@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_stale_copies_in_the_gaps_of_a_bucket(seed, is_ordered):
    random = np.random.default_rng(seed)
    weights = {n: random.random(size, np.float32) for n, size in enumerate(random.integers(2, 100, 14))}
    trained = [n for n in weights if random.random() < 0.7]
    masters, starts = [], {}
    for n in trained:
        gap = -sum(map(len, masters)) % 64
        stale = min((weights[other] for other in weights if other not in starts), key=len)
        masters.append(np.resize(stale, gap))
        starts[n] = sum(map(len, masters))
        masters.append(weights[n])
    master = np.concatenate(masters)
    places = from_array(np.arange(len(master), dtype=np.float32))
    bucket = {"param": from_array(master), "exp_avg": places, "exp_avg_sq": places}
    tensors = {n: from_array(values) for n, values in weights.items()}
    found = locate([bucket], tensors, is_ordered, False, "the bucket", Ledger())
    assert {n: state["exp_avg"].read()[0] for n, state in found.items()} == starts
