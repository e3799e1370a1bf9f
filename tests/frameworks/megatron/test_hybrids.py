"""gpt-oss and Qwen3-Next, to and from the real Megatron, at TP 2, PP 2 and EP 2."""

import pytest
import torch

import reloom
from tests.files import editing_tensors, tensors_in
from tests.frameworks.megatron.judge import megatron_outputs, megatron_saves
from tests.frameworks.megatron.kinds import KINDS
from tests.frameworks.megatron.test_judge import TOLERANCE
from tests.frameworks.megatron.test_written import logits_of
from tests.megatron.runs import FORMATS
from tests.models import token_ids

SHARDED = """--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --expert-model-parallel-size 2
    --expert-tensor-parallel-size 1"""
# A tensor that only this family has, and a change to it that a wrong table would make.
FAULTS = {
    "gpt_oss": (
        "model.layers.1.mlp.experts.gate_up_proj",
        lambda both: both.unflatten(2, (-1, 2)).flip(3).flatten(2),
    ),
    "qwen3_next": ("model.layers.0.linear_attn.in_proj_ba.weight", lambda both: both.flip(0)),
}


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("recipe", FAULTS)
def test_megatron_computes_what_transformers_does(recipe, to, hf_folder, tmp_path):
    grouped = {"grouped_gemm": True} if to == "megatron-legacy" else {}
    got, wanted = logits_of(hf_folder(recipe), tmp_path / "out", to, tp=2, pp=2, ep=2, etp=1, **grouped)
    print(f"largest error {(got - wanted).abs().max():.1e}")
    assert (got - wanted).abs().max() < TOLERANCE


@pytest.mark.parametrize("recipe", FAULTS)
def test_control_a_wrong_order_shows(recipe, hf_folder, tmp_path):
    source, (name, change) = hf_folder(recipe), FAULTS[recipe]
    _, wanted = logits_of(source, tmp_path / "right", "megatron")
    with editing_tensors(source) as tensors:
        tensors[name] = change(tensors[name]).contiguous()
    got, _ = logits_of(source, tmp_path / "wrong", "megatron")
    assert (got - wanted).abs().max() > 0.01


@pytest.mark.parametrize("form", ["torch_dist", "torch"])
@pytest.mark.parametrize(("kind", "model_type"), [("gpt-oss", "gpt_oss"), ("gated DeltaNet", "qwen3_next")])
def test_what_megatron_saved_converts_and_comes_back(kind, model_type, form, tmp_path):
    inputs = {"input_ids": token_ids()}
    wanted = megatron_saves(tmp_path / "run", f"{KINDS[kind]} {SHARDED} --ckpt-format {form}".split(), inputs)
    report = reloom.convert(tmp_path / "run", tmp_path / "hf", set={"vocab_size": 128}, check=True)
    assert report.config["model_type"] == model_type
    assert ("mtp.fc.weight" in tensors_in(tmp_path / "hf")) == ("mtp_logits" in wanted)
    with torch.no_grad():
        error = (
            (reloom.load(tmp_path / "hf", experts_implementation="eager")(**inputs).logits - wanted["logits"])
            .abs()
            .max()
        )
    print(f"largest error {error:.1e}")
    assert error < TOLERANCE

    flags = reloom.convert(tmp_path / "hf", tmp_path / "again", "megatron", tp=2, pp=2).load_flags
    got = megatron_outputs(tmp_path / "again", flags, inputs)
    for name in wanted:  # the prediction layer's logits too, which transformers does not compute
        assert (got[name][..., :128] - wanted[name]).abs().max() < TOLERANCE
