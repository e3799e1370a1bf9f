"""`stream` from a checkpoint. tests/frameworks/megatron has the live models."""

import pytest
import torch

import reloom
from tests.files import assert_same_tensors, tensors_in
from tests.megatron.runs import golden


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.parametrize("case", ["deepseekv3-dist-mtp", "gpt2-legacy-tp2-pp2"])
@pytest.mark.filterwarnings("ignore:This release's NullTokenizer")
def test_it_yields_what_convert_writes(case, dtype, tmp_path):
    report = reloom.convert(golden(case), tmp_path / "hf", dtype=dtype)
    streamed = dict(reloom.stream(golden(case), dtype=dtype))
    assert list(streamed) == list(report.origins)
    assert_same_tensors(streamed, tensors_in(tmp_path / "hf"))


def test_another_live_model_is_refused():
    with pytest.raises(reloom.ReloomError, match="not a Linear"):
        reloom.stream(torch.nn.Linear(2, 2))
