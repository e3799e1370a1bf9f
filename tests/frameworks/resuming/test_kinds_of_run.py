"""Runs with Muon, a frozen tower, a LoRA or rates of their own stop after three steps, and go on elsewhere."""

from dataclasses import replace
from functools import cache

import pytest

import reloom
from tests.frameworks.resuming.course import Plan
from tests.frameworks.resuming.relay import Stretch, run, unbroken
from tests.frameworks.resuming.test_relay import SIZES, TOLERANCE
from tests.models import saved

# Muon's matrices are the same in Megatron and in transformers only where the MLP has no gate.
RECIPES = {"muon": "nemotron", "rates": "llama", "tower": "gemma3", "lora": "llama", "frozen": "llama"}
TOWER = "vision_tower"
STARTS = {
    "megatron": (
        4,
        [("muon", {"tp": 2}), ("rates", {"tp": 2}), ("frozen", {"tp": 2, "frozen": "embedding|linear_fc2"})],
    ),
    "fsdp": (3, [("muon", {}), ("tower", {}), ("lora", {})]),
    "deepspeed": (3, [("muon", {"stage": 2}), ("muon", {"stage": 3}), ("lora", {"stage": 2})]),
    "trainer": (1, [("tower", {}), ("lora", {}), ("rates", {}), ("frozen", {})]),
}
RESUMES = {
    "megatron": (
        4,
        {
            "muon": {"tp": 2, "pp": 2},
            "rates": {"pp": 2},
            "frozen": {"pp": 2, "frozen": "embedding|linear_fc2"},
        },
    ),
    "fsdp": (2, {"muon": {}, "tower": {}, "lora": {}, "frozen": {}}),
    "deepspeed": (2, {"muon": {"stage": 2, "offload": True}, "tower": {"stage": 3}, "lora": {"stage": 3}}),
    "trainer": (1, {"tower": {}, "lora": {}, "frozen": {}, "rates": {}}),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    for recipe in set(RECIPES.values()):
        saved(folder / recipe, recipe, **({} if recipe == "gemma3" else SIZES))
    return folder


def plan_of(kind, work):
    return {
        "muon": Plan(muon=True),
        "rates": Plan(embedding_lr=0.003),
        "tower": Plan(frozen=TOWER),
        "lora": Plan(lora_on=str(work / RECIPES[kind])),
        "frozen": Plan(frozen="embed_tokens|down_proj"),
    }[kind]


@cache
def wanted(kind, work):
    return unbroken(work / RECIPES[kind], 6, plan_of(kind, work))


@cache
def stopped(framework, work):
    ranks, kinds = STARTS[framework]
    stretches = [
        Stretch(
            work / RECIPES[kind], 0, 3, False, work / f"{framework}-{number}", options, plan_of(kind, work)
        )
        for number, (kind, options) in enumerate(kinds)
    ]
    for (kind, _), losses in zip(kinds, run(framework, ranks, None, stretches), strict=True):
        assert losses == pytest.approx(wanted(kind, work)[:3], abs=TOLERANCE), (framework, kind)
    return [(kind, stretch.save) for (kind, _), stretch in zip(kinds, stretches, strict=True)]


def going_on(framework, kind, source, work):
    start, options = work / RECIPES[kind], RESUMES[framework][1][kind]
    converting = {"base": start, "set": {"lora_alpha": 20}} if kind == "lora" else {"config": start}
    if kind == "frozen" and source.name.startswith("trainer"):  # One by one, the shapes fit several layers.
        converting["set"] = {"optimizer.frozen": "*embed_tokens*,*down_proj*"}
    if (framework, kind) == ("deepspeed", "tower"):
        with pytest.raises(reloom.ReloomError, match="frozen-weights"):
            reloom.convert(
                source, "memory://no", "deepspeed-universal", optimizer=True, dry_run=True, **converting
            )
        converting["accept"], options = ["frozen-weights"], options | {"frozen_from": start}
    plan = replace(
        plan_of(kind, work), has_empty_group=framework == "fsdp" and source.name.startswith("trainer")
    )
    return Stretch(source, 3, 6, options=options, plan=plan, converting=converting)


@pytest.mark.parametrize("framework", RESUMES)
def test_the_loss_does_not_notice(framework, work):
    ranks, kinds = RESUMES[framework]
    sources = [(kind, source) for other in STARTS for kind, source in stopped(other, work) if kind in kinds]
    stretches = [going_on(framework, kind, source, work) for kind, source in sources]
    controls = {kind: each for (kind, _), each in zip(sources, stretches, strict=True) if framework == "fsdp"}
    forgetful = [replace(each, plan=replace(each.plan, forgets=True)) for each in controls.values()]
    found = run(framework, ranks, None, stretches + forgetful)
    errors = [
        (kind, max(abs(a - b) for a, b in zip(losses, wanted(kind, work)[3:], strict=True)))
        for kind, losses in zip([*(kind for kind, _ in sources), *controls], found, strict=True)
    ]
    print(framework, [source.name for _, source in sources], errors)
    assert all(error < TOLERANCE for _, error in errors[: len(sources)]), errors
    assert all(error > 30 * TOLERANCE for _, error in errors[len(sources) :]), errors
