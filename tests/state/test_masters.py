"""Master weights are held to the working weights, and rebuilt from a precision-aware run's remainders."""

import io
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reloom
from tests.files import tensors_in
from tests.megatron.runs import set_args
from tests.models import loaded
from tests.state.cases import assert_has_the_state_of, checkpoint, unrecorded
from tests.state.test_numbering import as_lightning, stepped
from tests.state.test_refusals import editing

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing")

NAME = "state-megatron-qwen3-tied-bf16-pp2-buckets"
MASTER = "optimizer.state.param."


def stored_in(folder):
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {
        k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries.items() if hasattr(e, "size")
    }
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def resaved(tmp_path, change):
    """Gives the run, fully reshardable, with `change(master)` for each pair of a master and a working weight."""
    reloom.convert(checkpoint(NAME), run := tmp_path / "run", "megatron", optimizer=True, **unrecorded(NAME))
    [folder] = run.glob("iter_*")
    state = stored_in(folder)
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


def through_fp8(file, offset, length):
    """Rewrites one chunk in its place."""
    data = bytearray(file.read_bytes())
    weight, out = torch.load(io.BytesIO(data[offset : offset + length])), io.BytesIO()
    torch.save(weight.copy_((weight * 64).to(torch.float8_e4m3fn).bfloat16() / 64), out)
    assert len(out.getvalue()) == length
    data[offset : offset + length] = out.getvalue()
    file.write_bytes(data)
    (file.parent / ".metadata").touch()


def test_fp8_weights_confirm_the_buckets_too(tmp_path, monkeypatch):
    run = shutil.copytree(checkpoint(NAME), tmp_path / "run")
    [folder] = run.glob("iter_*")
    for item in dcp.FileSystemReader(folder).read_metadata().storage_data.items():
        if "linear_" in item[0].fqn and item[0].fqn.endswith(".weight"):
            through_fp8(folder / item[1].relative_path, item[1].offset, item[1].length)
    with pytest.raises(reloom.ReloomError, match="cannot be confirmed"):
        reloom.convert(run, tmp_path / "out", "dcp", optimizer=True, **unrecorded(NAME))
    monkeypatch.setattr("reloom.layouts.megatron.optimizer.reading.is_quantised", lambda args: True)
    reloom.convert(run, tmp_path / "out", "dcp", optimizer=True, check=True, **unrecorded(NAME))
    assert_has_the_state_of(NAME, tmp_path / "out")


@pytest.mark.parametrize("keeps_remainders", [False, True])
def test_transformer_engines_adam_outside_megatron(keeps_remainders, hf_folder, tmp_path):
    model = loaded(hf_folder("llama"))
    optimizer, masters = (
        stepped(model, model.parameters()),
        {n: p.detach() for n, p in model.named_parameters()},
    )
    for parameter in model.parameters():
        low, high = halves(parameter.detach())
        state = optimizer.state[parameter]
        state["master_param"], parameter.data = low if keeps_remainders else parameter.data, high
        optimizer.param_groups[0]["step"] = int(state.pop("step"))
    file = as_lightning(model, [optimizer], tmp_path / "last.ckpt")
    reloom.convert(file, tmp_path / "out", optimizer=True, accept=["weight-decay"], check=True)
    torch.testing.assert_close(tensors_in(tmp_path / "out"), masters, atol=0, rtol=0)


def test_zeros_masters_are_held_to_its_working_weights(tmp_path):
    run = shutil.copytree(checkpoint("deepspeed-zero1-bf16-aligned"), tmp_path / "run")
    with editing(next(run.glob("*/mp_rank_00_model_states.pt"))) as header:
        next(t for name, t in header["module"].items() if ".1." in name and t.ndim == 2).mul_(1.05)
    with pytest.raises(reloom.ReloomError, match="do not round to the weights"):
        reloom.convert(run, tmp_path / "out", **unrecorded("deepspeed-zero1-bf16-aligned"))
