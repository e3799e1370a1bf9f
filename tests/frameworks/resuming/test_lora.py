"""verl, FSDP and DeepSpeed each save a LoRA run. Merged or exported, it computes what the run did."""

import peft
import pytest
import torch

import reloom
from reloom.opening.checkpoints import Opening
from tests.frameworks.resuming import course
from tests.frameworks.resuming.test_savers import losses_under
from tests.models import loaded

UNDER_FSDP = ["verl", "verl-alone", "verl-fsdp1", "dcp"]
UNDER_ZERO = {"zero2": (2, False), "zero2-alone": (2, True), "zero3": (3, False), "zero3-alone": (3, True)}


@pytest.fixture(scope="module")
def wanted(start):
    fsdp = [{"wrapper": name, "save": start.with_name(name)} for name in UNDER_FSDP]
    zero = [
        {"save": start.with_name(n), "stage": stage, "alone": alone}
        for n, (stage, alone) in UNDER_ZERO.items()
    ]
    logits = losses_under("under_savers_with_lora", "verl", fsdp, start)
    logits += losses_under("under_deepspeed_with_lora", "peft", zero, start)
    return dict(zip([*UNDER_FSDP, *UNDER_ZERO], map(torch.tensor, logits), strict=True))


@pytest.mark.parametrize("name", [*UNDER_FSDP, *UNDER_ZERO])
@torch.no_grad()
def test_it_merges_and_exports(name, start, wanted, tmp_path):
    def error(model):
        return (model(course.batch(3)).logits - wanted[name]).abs().max()

    run, scale = start.with_name(name), {} if "verl" in name else {"lora_alpha": 20}
    reloom.convert(run, tmp_path / "merged", base=start, set=scale, check=True)
    reloom.convert(run, tmp_path / "adapter", "peft", set=scale, check=True)
    assert error(loaded(tmp_path / "merged")) < 5e-5
    assert error(peft.PeftModel.from_pretrained(loaded(start), tmp_path / "adapter")) < 5e-5
    assert error(loaded(start)) > 0.01


def test_verl_and_zero_have_the_state_that_torch_saves(start, wanted):
    reading = Opening(base=start, set={"lora_alpha": 20}, optimizer=True)
    for pair in (("dcp", "verl"), ("dcp", "verl-alone"), ("zero2", "zero3-alone")):
        ours, theirs = (reading.model(start.with_name(name)).moments for name in pair)
        assert ours.keys() == theirs.keys()
        for name, moment in ours.items():
            assert moment.read() == pytest.approx(theirs[name].read(), abs=1e-6), name
    with pytest.raises(reloom.ReloomError):
        reading.model(start.with_name("verl-fsdp1"))
