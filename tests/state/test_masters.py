"""Megatron's master weights are held to its working weights, and rebuilt from a precision-aware run's remainders."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reloom
from tests.megatron.runs import set_args
from tests.state.cases import assert_has_the_state_of, checkpoint, unrecorded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")

NAME = "state-megatron-qwen3-tied-bf16-pp2-buckets"
MASTER = "optimizer.state.param."


def resaved(tmp_path, change):
    """Gives the run, fully reshardable, with `change(master)` for each pair of a master and a working weight."""
    reloom.convert(checkpoint(NAME), run := tmp_path / "run", "megatron", optimizer=True, **unrecorded(NAME))
    [folder] = run.glob("iter_*")
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries.items() if hasattr(e, "size")
    }
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    for key in [key for key in state if key.startswith(MASTER)]:
        state[key], state[key.removeprefix(MASTER)] = change(state[key])
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    return run


def halves(master):
    """As Transformer Engine's kernel splits it: the high half is rounded up where the low half is negative."""
    low, high = master.view(torch.int16).unflatten(-1, (-1, 2)).unbind(-1)
    return low.contiguous(), (high + (low < 0)).view(torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_remainders_give_the_masters_back_bit_for_bit(dtype, tmp_path):
    run = resaved(tmp_path, lambda master: (halves(master)[0].to(dtype), halves(master)[1]))
    reloom.convert(run, tmp_path / "out", "dcp", optimizer=True, check=True)
    assert_has_the_state_of(NAME, tmp_path / "out")


@pytest.mark.parametrize("wrong", [lambda m: m * 1.02, lambda m: m * 32768])
def test_masters_that_do_not_round_to_the_weights_are_refused(wrong, tmp_path):
    run = resaved(tmp_path, lambda master: (wrong(master), master.bfloat16()))
    with pytest.raises(reloom.ReloomError, match="do not round to the weights"):
        reloom.convert(run, tmp_path / "out", "dcp", optimizer=True)
    reloom.convert(run, tmp_path / "out", "dcp")


def test_weights_that_went_through_fp8_are_allowed_its_rounding(tmp_path):
    run = resaved(tmp_path, lambda master: (master, (master * 64).to(torch.float8_e4m3fn).bfloat16() / 64))
    set_args(run, fp8_param_gather=True)
    reloom.convert(run, tmp_path / "out", "dcp", optimizer=True)
    assert_has_the_state_of(NAME, tmp_path / "out")
