"""Three steps in each framework, and three more in each of the others, on other ranks."""

from functools import cache

import pytest

import reloom
from tests.frameworks.resuming import course
from tests.frameworks.resuming.relay import Stretch, run, unbroken
from tests.models import saved

TOLERANCE = 1e-4
SIZES = {"vocab_size": course.VOCABULARY, "num_hidden_layers": 2, "pad_token_id": None}
# The ranks and options with which each framework starts the run, and with which it goes on.
STARTS = {
    "megatron": (4, {"tp": 2}),
    "fsdp": (3, {}),
    "deepspeed": (3, {"stage": 2}),
    "trainer": (1, {}),
}
RESUMES = {
    "megatron": (4, {"tp": 2, "pp": 2}),
    "fsdp": (2, {}),
    "deepspeed": (2, {"stage": 3}),
    "trainer": (1, {}),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay")
    saved(folder / "start", "llama", **SIZES)
    return folder


@cache
def stopped(framework, work):
    ranks, options = STARTS[framework]
    stretch = Stretch(work / "start", 0, 3, has_state=False, save=work / framework, options=options)
    [losses] = run(framework, ranks, work / "start", [stretch])
    assert losses == pytest.approx(unbroken(work / "start", 3), abs=TOLERANCE)
    return work / framework


@pytest.mark.parametrize("framework", RESUMES)
def test_the_loss_does_not_notice(framework, work):
    ranks, options = RESUMES[framework]
    sources = [stopped(other, work) for other in STARTS]
    stretches = [Stretch(source, 3, 6, options=options) for source in sources]
    if framework == "deepspeed":  # the other stages have a loader of their own
        stretches += [Stretch(sources[0], 3, 6, options={"stage": stage}) for stage in (1, 2)]
    forgetful = Stretch(sources[0], 3, 6, has_state=False, options=options)
    *resumed, forgot = run(framework, ranks, work / "start", [*stretches, forgetful])
    wanted = unbroken(work / "start", 6)[3:]
    print(framework, max(abs(a - b) for losses in resumed for a, b in zip(losses, wanted, strict=True)))
    for stretch, losses in zip(stretches, resumed, strict=True):
        assert losses == pytest.approx(wanted, abs=TOLERANCE), stretch
    assert forgot[0] == pytest.approx(wanted[0], abs=TOLERANCE)
    assert abs(forgot[-1] - wanted[-1]) > 100 * TOLERANCE


@pytest.mark.parametrize(
    ("recipe", "options", "flags"),
    [
        ("qwen2", {"tp": 2, "pp": 2}, ""),
        ("qwen3", {}, "--ckpt-format torch_dist --overlap-grad-reduce --ddp-bucket-size 3000"),
        ("qwen3_moe", {"ep": 2, "grouped_gemm": True}, "--moe-router-load-balancing-type none"),
        ("deepseek_v3", {"ep": 2}, "--moe-router-load-balancing-type none"),
    ],
)
def test_the_buckets_hold_what_megatron_saves_as_whole_tensors(recipe, options, flags, tmp_path):
    """Megatron is given reloom's state, and saves it again in its default form before taking a step."""
    start = saved(tmp_path / "start", recipe, **SIZES)
    whole = f"{flags} --dist-ckpt-optim-fully-reshardable"
    first = Stretch(start, 0, 2, has_state=False, save=tmp_path / "whole", options=options | {"flags": whole})
    run("megatron", 4, start, [first])
    second = Stretch(first.save, 2, 2, save=tmp_path / "buckets", options=options | {"flags": flags})
    run("megatron", 4, start, [second])
    assert b"bucket_idx_0" in (second.save / "iter_0000002/.metadata").read_bytes()
    found = reloom.diff(first.save, second.save, config=start, optimizer=True)
    assert found.equal and not found.largest_error, (found.settings, found.tensors, found.damage)
