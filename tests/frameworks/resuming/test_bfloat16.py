"""Runs that compute in bfloat16 and keep master weights, with Adam, with its remainders, and with Muon."""

from dataclasses import replace

import numpy as np
import pytest

import reloom
from reloom.opening.checkpoints import Opening
from tests.frameworks.resuming.course import Plan
from tests.frameworks.resuming.relay import Stretch, run
from tests.frameworks.resuming.test_relay import SIZES
from tests.models import saved

BF16 = {"dtype": "bf16"}
UNBALANCED = "--moe-router-load-balancing-type none"


def gap(ours, theirs):
    return max(abs(a - b) for a, b in zip(ours, theirs, strict=True))


def in_megatron(muon, folder):
    """Gives the second stretch, its losses in an unbroken run, and how far another sharding alone moves those."""
    start, plan = (
        saved(folder / "start", "nemotron" if muon else "llama", **SIZES),
        Plan(bf16=True, muon=muon),
    )
    whole = Stretch(start, 0, 6, False, options={"tp": 2}, plan=plan, converting=BF16)
    first = replace(whole, stop=3, save=folder / "megatron")
    second = Stretch(first.save, 3, 6, plan=plan, converting={"config": start})
    shardings = [replace(second, options=options) for options in ({"tp": 2}, {}, {"pp": 2})]
    unbroken, _, same, *resharded = run("megatron", 2, start, [whole, first, *shardings])
    assert same == unbroken[3:]
    return second, same, max(gap(losses, same) for losses in resharded)


def test_another_framework_is_as_near_as_another_sharding(tmp_path):
    stretches, wanted, noises = zip(
        *(in_megatron(muon, tmp_path / str(muon)) for muon in (False, True)), strict=True
    )
    zero = [replace(each, options={"stage": 2, "offload": each.plan.muon}) for each in stretches]
    forgetful = [replace(each, plan=replace(each.plan, forgets=True)) for each in stretches]
    found = run("deepspeed", 3, None, zero) + run("fsdp", 3, None, [*stretches, *forgetful])
    for number, noise in enumerate(noises):
        in_deepspeed, in_fsdp, forgot = (gap(losses, wanted[number]) for losses in found[number::2])
        print(noise, in_deepspeed, in_fsdp, forgot)
        assert max(in_deepspeed, in_fsdp) <= 2 * noise < forgot / 3


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("qwen2", {"tp": 2, "pp": 2, "flags": "--overlap-grad-reduce --ddp-bucket-size 3000"}),
        ("qwen3_moe", {"ep": 2, "grouped_gemm": True, "flags": UNBALANCED}),
        ("deepseek_v3", {"ep": 2, "flags": UNBALANCED}),
    ],
)
def test_remainders_in_buckets_give_the_masters(recipe, options, tmp_path):
    start = saved(tmp_path / "start", recipe, **SIZES)
    whole = Stretch(start, 0, 1, False, tmp_path / "whole", options, Plan(bf16=True), BF16)
    halves = replace(whole, save=tmp_path / "halves", options=options | {"remainders": True})
    run("megatron", 4, start, [whole, halves])
    assert b"int16" in (halves.save / "iter_0000001/.metadata").read_bytes()
    ours, theirs = (Opening(optimizer=True, config=start).model(each.save) for each in (halves, whole))
    for name, wanted in {**theirs.weights, **theirs.moments}.items():
        # Transformer Engine rounds a tie away from zero, and torch, which made these working weights, to even.
        is_tie = (
            wanted.read().view(np.uint32) & 0xFFFF == 0x8000 if name in theirs.training.members else False
        )
        assert np.all(({**ours.weights, **ours.moments}[name].read() == wanted.read()) | is_tie), name


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_muon_with_experts_on_ranks_of_their_own(dtype, tmp_path):
    start, plan = saved(tmp_path / "start", "qwen3_moe", **SIZES), Plan(bf16=dtype == "bf16", muon=True)
    options = {"ep": 2, "flags": UNBALANCED}
    first = Stretch(start, 0, 2, False, tmp_path / "first", options, plan, {"dtype": dtype})
    again = Stretch(first.save, 2, 2, save=tmp_path / "again", options=options | {"tp": 2}, plan=plan)
    run("megatron", 4, start, [first, again])
    found = reloom.diff(first.save, again.save, config=start, optimizer=True)
    assert found.equal and not found.largest_error, (found.settings, found.tensors, found.damage)
