"""A norm's offset of one changes a value only where source and target disagree on it."""

import pytest
import torch

import reloom
from tests.files import assert_same_tensors, editing_tensors, tensors_in
from tests.megatron.runs import edit_files, rank_state, set_args, written

NORM = "decoder.final_layernorm.weight"


@pytest.fixture
def centred(hf_folder):
    """A run whose norms are so small that adding one would round most of them away."""
    with editing_tensors(source := hf_folder("llama-tied")) as tensors:
        tensors |= {name: (tensor - 1) / 1000 for name, tensor in tensors.items() if "norm" in name}
    set_args(run := written(source), layernorm_zero_centered_gamma=True)
    return run


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_resharding_keeps_every_bit(dtype, centred, tmp_path):
    report = reloom.convert(centred, tmp_path / "dist", "megatron", tp=2, dtype=dtype, check=True)
    reloom.convert(tmp_path / "dist", tmp_path / "back", "megatron-legacy", check=True)
    assert not [change for change in report.changes if "one" in change]
    before, after = (rank_state(run, "00") for run in (centred, tmp_path / "back"))
    norms = [name for name in before if "norm" in name and before[name] is not None]
    assert len(norms) == 9 and all(
        torch.equal(after[name], before[name].to(dtype or torch.float32)) for name in norms
    )


def test_diff_sees_a_change_that_adding_one_would_hide(centred, tmp_path):
    reloom.convert(centred, tmp_path / "other", "megatron-legacy")
    edit_files(tmp_path / "other", lambda saved: saved["model"][NORM].add_(1e-9))
    assert not reloom.diff(centred, tmp_path / "other").equal


def test_the_local_spec_gets_plain_norms(centred, tmp_path):
    report = reloom.convert(centred, tmp_path / "local", "megatron-legacy", impl="local", check=True)
    assert "--apply-layernorm-1p" not in report.load_flags
    assert torch.equal(rank_state(tmp_path / "local", "00")[NORM], rank_state(centred, "00")[NORM] + 1)


def test_qwen3_next_in_bfloat16_comes_back_bit_for_bit(hf_folder, tmp_path):
    """Only DeltaNet's output norm differs between the two, and 0.1 - 1 does not fit in bfloat16."""
    with editing_tensors(source := hf_folder("qwen3_next")) as tensors:
        tensors["model.layers.0.linear_attn.norm.weight"][0] = 0.1
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}
    report = reloom.convert(source, tmp_path / "run", "megatron", tp=2, check=True)
    assert report.changes == ["one taken from 2 norm weights, in float32"]
    reloom.convert(tmp_path / "run", tmp_path / "back", check=True)
    assert_same_tensors(tensors_in(tmp_path / "back"), tensors)
