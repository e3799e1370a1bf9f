"""What NeMo Automodel's own checkpointer saves converts with no flags, and computes what the run did."""

import shutil

import pytest
import torch

import reloom
from reloom.errors import ReloomError
from reloom.opening.checkpoints import Opening
from tests.files import run_main
from tests.frameworks.native_files.judge import run
from tests.models import build, first_output, loaded, token_ids

TOLERANCE = 1e-4
_LLAMA, _MIXTURE = {"class": "llama.LlamaForCausalLM"}, {"class": "qwen3_moe.Qwen3MoeForCausalLM"}
_LORA = {"dim": 4, "alpha": 6, "target_modules": ["*_proj"]}
_OF_EXPERTS = _LORA | {"target_modules": ["*q_proj", "*.experts"]}
_SQUARE = {"moe_intermediate_size": 24}  # The shapes then do not tell which form an adapter of experts has.
RUNS = {
    "llama": ("llama", {}, _LLAMA),
    "tied": ("llama-tied", {}, _LLAMA | {"saving": {"v4_compatible": True}}),
    "torch-save": ("llama", {}, _LLAMA | {"saving": {"model_save_format": "torch_save"}}),
    "mixture": ("qwen3_moe", {}, _MIXTURE | {"saving": {"save_consolidated": False}}),
    "of-transformers": ("mixtral", {}, {}),
    "lora": ("llama", {}, _LLAMA | {"peft": _LORA}),
    "dora": ("qwen3", {}, {"peft": _LORA | {"use_dora": True}}),
    "lora-experts": ("qwen3_moe", _SQUARE, _MIXTURE | {"peft": _OF_EXPERTS}),
    "lora-older-experts": (
        "qwen3_moe",
        _SQUARE,
        _MIXTURE | {"peft": _OF_EXPERTS, "saving": {"legacy_paramwrapper_layout": True}},
    ),
    "lora-each-expert": (
        "qwen3_moe",
        {},
        _MIXTURE | {"peft": _OF_EXPERTS, "saving": {"v4_compatible": True}},
    ),
}
LAST, EARLIER = "epoch_0_step_10", "epoch_0_step_9"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("automodel"), []
    for name, (recipe, settings, job) in RUNS.items():
        build(recipe, **settings).save_pretrained(root / f"{name}-base")
        jobs.append(
            {"run": root / name, "base": root / f"{name}-base", "tokens": token_ids().tolist(), **job}
        )
    run("in_automodel.py", "automodel", jobs)
    return root


def error(folder, runs, name, step=10):
    return (first_output(loaded(folder)) - torch.load(runs / f"{name}.{step}")["logits"]).abs().max()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gives_its_latest_save_and_not_the_one_before(name, runs, tmp_path):
    reloom.convert(runs / name, tmp_path / "out", check=True)
    assert error(tmp_path / "out", runs, name) < TOLERANCE
    assert error(tmp_path / "out", runs, name, 9) > 100 * TOLERANCE


@pytest.mark.parametrize("name", ["llama", "torch-save", "lora"])
def test_each_folder_of_a_save_and_all_of_a_runs_saves(name, runs, tmp_path):
    assert run_main("convert", runs / name, tmp_path / "all", "--iterations", "all")[0] == 0
    assert error(tmp_path / "all" / EARLIER, runs, name, 9) < TOLERANCE
    for path in ("LATEST", LAST, f"{LAST}/model", "LATEST/model"):
        assert reloom.diff(runs / name / path, tmp_path / "all" / LAST).equal


def test_the_export_is_read_once_the_shards_are_deleted(runs, tmp_path):
    save = shutil.copytree(
        runs / "llama" / LAST, tmp_path / "renamed", ignore=shutil.ignore_patterns("shard-*")
    )
    reloom.convert(save, tmp_path / "out")
    assert error(tmp_path / "out", runs, "llama") < TOLERANCE


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_an_unfinished_save_is_passed_over_or_refused(name, runs, tmp_path):
    copy = shutil.copytree(runs / name, tmp_path / "run", symlinks=True)
    (copy / LAST / ".incomplete").touch()
    assert reloom.diff(copy, copy / EARLIER).equal
    with pytest.raises(ReloomError, match="not complete"):
        reloom.open(copy / LAST)


def test_latest_wins_over_a_higher_step_also_as_a_text_file(runs, tmp_path):
    copy = shutil.copytree(runs / "llama", tmp_path / "run", symlinks=True)
    (copy / "LATEST").unlink()
    (copy / "LATEST").symlink_to(EARLIER)
    assert reloom.diff(copy, copy / EARLIER).equal
    (copy / "LATEST").unlink()
    (copy / "LATEST.txt").write_text(EARLIER)
    assert reloom.diff(copy, copy / EARLIER).equal


@pytest.mark.parametrize("rank", ["00001", "00002"])
def test_a_lost_rank_is_refused(rank, runs, tmp_path):
    save = shutil.copytree(
        runs / "mixture" / EARLIER, tmp_path / EARLIER, ignore=shutil.ignore_patterns(f"shard-{rank}-*")
    )
    with pytest.raises(ReloomError):
        reloom.convert(save, tmp_path / "out")


def test_a_recipe_that_overrides_its_bases_config_needs_the_runs_own(runs, tmp_path):
    save = shutil.copytree(runs / "torch-save" / LAST, tmp_path / LAST)
    (save / "config.yaml").write_text((save / "config.yaml").read_text() + "  rope_theta: 77.0\n")
    with pytest.raises(ReloomError, match="--config"):
        reloom.open(save)


@pytest.mark.parametrize("name", ["llama", "torch-save"])
def test_the_optimizer_and_its_schedule_are_carried(name, runs, tmp_path):
    # Unlike this run, a Trainer does not decay norms.
    reloom.convert(runs / name, tmp_path / "out", optimizer=True, check=True, accept=["weight-decay"])
    kept, written = torch.load(runs / f"{name}.10"), torch.load(tmp_path / "out/optimizer.pt")
    names = [name for name, _ in loaded(tmp_path / "out").named_parameters()]
    assert len(written["state"]) == len(names) == len(kept["state"])
    for kind in ("exp_avg", "exp_avg_sq"):
        wanted, found = (
            sorted(s[kind].flatten().tolist() for s in each["state"].values()) for each in (kept, written)
        )
        assert found == wanted
    assert written["param_groups"][0]["lr"] == kept["lr"]
    assert written["param_groups"][0]["initial_lr"] == 0.02
    schedule = Opening(optimizer=True).model(runs / name).training.schedule
    assert (schedule.style, schedule.decay_from, schedule.decay_to) == ("cosine", 1, 9)


@pytest.mark.parametrize("name", ["mixture", "lora"])
def test_a_state_that_has_other_names_than_the_weights_is_refused(name, runs, tmp_path):
    with pytest.raises(ReloomError, match="optimizer"):
        reloom.convert(runs / name, tmp_path / "out", optimizer=True)
