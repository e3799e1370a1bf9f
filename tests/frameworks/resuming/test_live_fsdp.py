"""`stream` and `convert` on live transformers models under the real FSDP2."""

import subprocess
import sys

import pytest
import torch

from tests.files import assert_same_tensors, tensors_in
from tests.models import loaded, saved

CASES = ["llama-tied:fsdp", "qwen3_moe:fsdp", "qwen3:hsdp", "qwen3:tp", "qwen3:lora"]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    for recipe in {case.partition(":")[0] for case in CASES}:
        saved(folder / recipe, recipe)
    subprocess.run(
        [sys.executable, "-m", f"{__package__}.live_fsdp", folder, *CASES], check=True, timeout=600
    )
    return folder


@pytest.mark.parametrize("case", CASES)
def test_every_rank_streams_the_model_that_it_computes_with(case, work):
    recipe, form = case.split(":")
    written = tensors_in(work / case / "saved")
    for rank in range(4):
        found = torch.load(work / case / f"{rank}.pt")
        torch.testing.assert_close(found["after"], written, rtol=0, atol=1e-6 * (form == "lora"))
    name = "model.layers.0.self_attn.q_proj.weight"
    assert not torch.equal(found["before"][name], found["after"][name])
    if form != "lora":
        assert_same_tensors(found["before"], tensors_in(work / recipe))
        assert torch.equal(found["whole"][name], written[name])
    with torch.no_grad():
        logits = loaded(work / case / "saved")(found["tokens"]).logits
    assert (logits - found["logits"]).abs().max() < 5e-5
