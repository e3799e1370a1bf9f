"""A run's saves: listed, exported and followed."""

import json
import os
import shutil

import pytest
import torch

import reloom
from reloom import ReloomError
from reloom.compare.inspection import inspect
from reloom.conversion import watching
from tests.deepspeed.zero import save_zero
from tests.files import GOLDEN, run_main

TRACKER = "latest_checkpointed_iteration.txt"


def megatron_run(tmp_path, case, numbers):
    run = tmp_path / "run"
    for number in numbers:
        shutil.copytree(next((GOLDEN / case / "checkpoint").glob("iter_*")), run / f"iter_{number:07d}")
    (run / TRACKER).write_text(str(numbers[-1]))
    return run


def completeness(run):
    return {save["iteration"]: save["complete"] for save in inspect(run, {})["saves"]}


@pytest.mark.parametrize("case", ["megatron-llama-legacy-tp2", "megatron-llama-dist-tp2-pp2"])
def test_megatrons_saves(case, tmp_path):
    run = megatron_run(tmp_path, case, [10, 20, 30, 40, 50])
    (run / TRACKER).write_text("40")
    os.truncate(max((run / "iter_0000010").rglob("*.*p*"), key=os.path.getsize), 1000)
    lost = max([*(run / "iter_0000020").glob("mp_rank_*"), *(run / "iter_0000020").glob("*.distcp")])
    lost.rename(tmp_path / "lost")
    assert completeness(run) == {10: False, 20: False, 30: True, 40: True, 50: False}
    assert "incomplete: " + TRACKER in run_main("inspect", run)[1]

    status, printed, _ = run_main("convert", run, tmp_path / "out", "--iterations", "all", "--json")
    assert status == 2 and "iter_0000020" in json.loads(printed)["error"]
    assert sorted(os.listdir(tmp_path / "out")) == ["iter_0000030", "iter_0000040"]
    reports = reloom.convert(run, tmp_path / "out", iterations=[30, 40])
    assert [(r.iteration, r.was_finished) for r in reports] == [
        ("iter_0000030", True),
        ("iter_0000040", True),
    ]
    for iterations, code in (("50", "unfinished_save"), ("30,31", "not_found"), ("", "usage")):
        with pytest.raises(ReloomError) as refusal:
            reloom.convert(run, tmp_path / "out", iterations=iterations)
        assert refusal.value.code == code


def test_a_trainers_saves(hf_folder, tmp_path):
    model, run = hf_folder("llama-tied"), tmp_path / "run"
    for number in (5, 10, 100):
        shutil.copytree(model, run / f"checkpoint-{number}")
        (run / f"checkpoint-{number}/trainer_state.json").write_text("{}" if number < 100 else '{"glo')
    assert completeness(run) == {5: True, 10: True, 100: False}
    assert "--iterations" in run_main("convert", run, tmp_path / "out")[2]
    status, printed, warned = run_main(
        "convert", run, run / "exports", "--iterations", "all", "--dtype", "bf16"
    )
    assert status == 0 and "from hf, checkpoint-10" in printed and "checkpoint-100 is passed over" in warned
    stored = json.loads((run / "exports/checkpoint-5/reloom.json").read_text())
    assert (stored["iteration"], stored["left_behind"]) == (
        "checkpoint-5",
        {"trainer_state.json": "training state"},
    )


@pytest.mark.parametrize("case", ["deepspeed-zero3-gpt2", "tf-bert-partitioned", "libai-t5"])
def test_other_layouts_saves(case, tmp_path):
    run = GOLDEN / case / "checkpoint"
    [save], [report] = inspect(run, {})["saves"], reloom.convert(run, tmp_path, iterations="all")
    assert (
        save["complete"]
        and report.iteration == save["name"]
        and reloom.diff(run, tmp_path / save["name"]).equal
    )


def test_watching_exports_a_save_only_once_it_is_whole(tmp_path, monkeypatch):
    run, out = megatron_run(tmp_path, "megatron-llama-legacy-tp2", [10]), tmp_path / "out"
    seen = []

    def train():
        shutil.copytree(run / "iter_0000010/mp_rank_00", run / "iter_0000020/mp_rank_00")
        yield
        shutil.copytree(run / "iter_0000010/mp_rank_01", run / "iter_0000020/mp_rank_01")
        yield
        (run / TRACKER).write_text("20")
        yield
        raise KeyboardInterrupt

    steps = train()
    monkeypatch.setattr(watching.time, "sleep", lambda _: (seen.append(len(os.listdir(out))), next(steps)))
    status, printed, _ = run_main("convert", run, out, "--watch", "--json")
    lines = [json.loads(line) for line in printed.splitlines()]
    assert status == 130 and seen == [1, 1, 1, 2]
    assert [line.get("iteration") or line["code"] for line in lines] == [
        "iter_0000010",
        "iter_0000020",
        "interrupted",
    ]
    assert len(reloom.convert(run, out, iterations="10,20", watch=True)) == 2  # and then it ends


@pytest.mark.parametrize("case", ["deepspeed-zero2-bert", "deepspeed-zero3-gpt2"])
def test_a_zero_rank_that_is_a_copy(case, tmp_path):
    run = shutil.copytree(GOLDEN / case / "checkpoint", tmp_path / "run")
    first, second = sorted(run.glob("*/*optim_states.pt"))
    shutil.copy(first, second)
    with pytest.raises(ReloomError, match="one is a copy"):
        reloom.open(run)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("counted_in", ["state", "param_groups"])
def test_zero_ranks_of_different_steps(stage, counted_in, hf_folder, tmp_path):
    folder = hf_folder("llama-tied")
    tag = save_zero(tmp_path / "run", reloom.load(folder), stage, 2)
    for step, file in enumerate(sorted(tag.glob("*optim_states.pt")), 7):
        saved = torch.load(file)
        own, key = (
            saved["optimizer_state_dict"],
            "base_optimizer_state" if stage < 3 else "optimizer_state_dict",
        )
        del own["base_optimizer_state"]
        own[key] = {"state": {0: {"step": torch.tensor(float(step))}}, "param_groups": [{"step": step}]}
        own[key] = {counted_in: own[key][counted_in]}
        torch.save(saved, file)
    with pytest.raises(ReloomError, match="not of one save: the step is 8 in one and 7"):
        reloom.open(tag, config=folder)
