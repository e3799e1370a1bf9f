"""OneFlow loads what reloom wrote, and reloom reads what OneFlow saved."""

from pathlib import Path

import numpy as np
import pytest

import reloom
from reloom.containers.oneflow import read_oneflow
from reloom.storage.location import Location
from tests.files import GOLDEN, assert_same_tensors, tensors_in
from tests.frameworks.environments import run_in


@pytest.mark.parametrize(
    ("case", "dtype", "stored"),
    [("libai-t5", "fp32", "float32"), ("libai-mt5", "fp16", "float16"), ("libai-mt5", "bf16", "float32")],
)
def test_a_model_passes_through_oneflow(case, dtype, stored, tmp_path):
    reloom.convert(GOLDEN / case / "checkpoint", tmp_path / "hf", dtype=dtype)
    reloom.convert(tmp_path / "hf", tmp_path / "run", "libai")
    run_in("oneflow", Path(__file__).with_name("harness.py"), tmp_path / "run")

    seen = np.load(tmp_path / "run.npz")
    original = read_oneflow(Location.of(GOLDEN / case / "checkpoint/model_final/model"))
    assert len(seen) == len(original)
    rounded = reloom.open(tmp_path / "hf").dtype
    for name, tensor in original.items():
        assert seen[f"m{name}"].dtype.name == stored
        assert np.array_equal(seen[f"m{name}"], tensor.read().astype(rounded).astype(stored)), name

    for kind in ("global", "local"):
        config = tmp_path / "run/config.yaml"
        reloom.convert(tmp_path / "run-again" / kind, tmp_path / kind, config=config, dtype=dtype)
        assert_same_tensors(tensors_in(tmp_path / kind), tensors_in(tmp_path / "hf"))
