"""Nothing is deleted but the checkpoint that is being replaced, whatever goes wrong."""

import errno
import fcntl
import itertools
import json
import os
import random
import shutil
import stat
import sys
from pathlib import Path

import pytest

import reloom
from reloom import ReloomError
from reloom.conversion import convert as converting
from reloom.opening.companions import KNOWN
from reloom.storage.local import LocalFiles
from tests.files import GOLDEN, editing_json, editing_tensors
from tests.resilience.helpers import Stop, at_change, contents, die, was_killed

FOREIGN = [".git/HEAD", "README.md", "eval/results.json", "notes/release.txt", "LICENSE", "head.safetensors"]
FOREIGN += ["eval_vocab_coverage.json", "chat_template.jinja.bak"]
TARGETS = [{"max_shard_size": "100kB"}, {"to": "megatron"}, {"to": "megatron-legacy"}, {"dtype": "bf16"}]


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return {name: name.encode() for name in names}


def fail():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(int(os.environ.get("RELOOM_SEEDS", 2))))
def test_killed_or_failed_at_each_file_operation(seed, at, source, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # a kill loses nothing that was written
    choose, home = random.Random(seed), tmp_path / "home"
    out, mishap = home / "out", (die, fail)[seed % 2]
    before, after = choose.sample(TARGETS, 2)
    reloom.convert(source, tmp_path / "old", **before)
    reloom.convert(source, tmp_path / "new", **after)
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")

    def convert(**more):
        reloom.convert(source, at(out), **after, overwrite=True, workers=1, **more)

    def attempt():
        reached = at_change(step, mishap)
        try:
            convert()
        except ReloomError:
            assert reached
        if reached:
            die()

    for step in itertools.count():
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)
        foreign = plant(out, choose.sample(FOREIGN, 5))
        out.chmod(0o700)
        if not was_killed(attempt):
            break
        seen = contents(out)
        assert foreign.items() <= seen.items(), step
        own = {name: data for name, data in seen.items() if name not in foreign}
        staged = [contents(folder) for folder in home.rglob("*reloom-partial/*") if folder.is_dir()]
        assert own == old or any(new.items() <= (own | files).items() for files in [{}, *staged]), (
            "neither is whole"
        )
        assert own.items() <= old.items() or own.items() <= new.items(), "old and new are mixed"
        convert(resume=choose.random() < 0.7)
        assert contents(out) == new | foreign and stat.S_IMODE(out.stat().st_mode) == 0o700, step
        assert not list(home.rglob("*reloom-partial*")), step
    assert step > 15


@pytest.mark.parametrize(
    "case",
    [
        "megatron-llama-legacy-optimizer",
        "libai-t5-named",
        "paddle-bert",
        "tf-bert-partitioned",
        "deepspeed-zero2-bert",
    ],
)
def test_a_checkpoint_of_any_layout_goes_and_the_rest_stays(case, at, source, tmp_path):
    out = shutil.copytree(GOLDEN / case / "checkpoint", tmp_path / "out")
    foreign = plant(out, ["README.md", "LICENSE", "train.py", "notes.index", "logs/run.meta"])
    plant(out, ["vocab.txt"])  # the old model's
    report = reloom.convert(source, at(out), overwrite=True)
    assert contents(out).keys() == {*foreign, *report.files, "reloom.json"}


@pytest.mark.parametrize(
    "stray", ["a.pdparams", "a.index", "a.distcp", "mp_rank_00/", "reloom.json", "config.json"]
)
def test_one_stray_file_makes_no_checkpoint(stray, source, tmp_path):
    documents = tmp_path / "documents"
    plant(documents, ["thesis.tex"])
    (documents / stray).mkdir() if stray.endswith("/") else (documents / stray).write_text("{}")
    before = contents(documents)
    with pytest.raises(ReloomError, match="not a checkpoint") as refusal:
        reloom.convert(source, documents, overwrite=True)
    assert refusal.value.code == "not_replaceable" and contents(documents) == before


@pytest.mark.parametrize("seed", range(6))
def test_a_name_that_only_resembles_a_models_file_is_neither_deleted_nor_carried(seed, source, tmp_path):
    choose, out = random.Random(seed), tmp_path / "out"
    names = [*sorted(KNOWN), "LICENSE", "modeling_x.py", "model-00001-of-00002.safetensors"]
    forms = [
        "{}.bak",
        "old_{}",
        "{0.stem}_results{0.suffix}",
        "eval_{0.stem}_2{0.suffix}",
        "{0.stem}.key",
        "{0.stem}.old{0.suffix}",
    ]
    alike = {form.format(Path(choose.choice(names))) for form in forms * 6}
    alike = {name for name in alike if not name.endswith(".safetensors")} | {
        "preprocessing_data.py",
        "modeling_notes.py",
    }
    reloom.convert(source, out) if seed % 2 else shutil.copytree(source, out)
    kept = plant(out, [*alike, "model-00001-of-00002.old.safetensors"])
    for name in alike:
        (source / name).write_text("private")
    report = reloom.convert(source, out, overwrite=True)
    assert report.carried == ["generation_config.json"] and alike <= report.left_behind.keys()
    assert kept.items() <= contents(out).items()


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "tokenizer.json", "chat_template.jinja", "optimizer.pt", "modules.json"]
)
def test_nothing_is_left_that_would_be_loaded_with_the_new_model(name, source, tmp_path):
    reloom.convert(source, out := tmp_path / "out")
    plant(out, [name])
    before = contents(out)
    with pytest.raises(ReloomError, match="would be loaded with it"):
        reloom.convert(source, out, overwrite=True)
    assert contents(out) == before


def test_an_output_that_a_run_has_saved_into_is_not_replaced(source, tmp_path):
    reloom.convert(source, out := tmp_path / "out", "megatron")
    shutil.copytree(next(folder for folder in out.iterdir() if folder.is_dir()), out / "iter_0002000")
    (out / "latest_checkpointed_iteration.txt").write_text("2000")
    with pytest.raises(ReloomError, match="a run of 2 saves"):
        reloom.convert(source, out, "megatron", overwrite=True)


def test_an_empty_name_is_not_the_current_folder(source, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(source, tmp_path / "here"))
    with pytest.raises(ReloomError, match="DST is empty"):
        reloom.convert(source, "", overwrite=True)


def test_a_run_of_several_saves_is_not_replaced(source, tmp_path):
    run = shutil.copytree(GOLDEN / "megatron-llama-legacy-tp2/checkpoint", tmp_path / "run")
    shutil.copytree(next(run.glob("iter_*")), run / "iter_0000000")
    with pytest.raises(ReloomError, match="a run of 2 saves"):
        reloom.convert(source, run, overwrite=True)


def test_stale_shards_go_but_no_file_of_the_users_is_written_over(source, tmp_path):
    out = tmp_path / "out"
    reloom.convert(source, out)
    plant(out, ["LICENSE", "model-00002-of-00009.safetensors"])
    (source / "LICENSE").write_text("another")
    with pytest.raises(ReloomError, match=r"holds LICENSE.*in the way"):
        reloom.convert(source, out, overwrite=True)
    (source / "LICENSE").write_text("LICENSE")
    report = reloom.convert(source, out, overwrite=True)
    assert contents(out).keys() == {*report.files, "reloom.json"}


def test_nothing_is_deleted_through_a_link_or_outside(source, tmp_path):
    out = tmp_path / "out"
    reloom.convert(source, out, "megatron")
    (out / "release").rename(tmp_path / "elsewhere")
    (out / "release").symlink_to(tmp_path / "elsewhere")
    before = contents(tmp_path / "elsewhere")
    reloom.convert(source, out, "megatron", dtype="bf16", overwrite=True)
    assert contents(tmp_path / "elsewhere") == before and not (out / "release").is_symlink()
    with editing_json(out / "reloom.json") as report:
        report["files"]["../elsewhere/common.pt"] = 1
    with pytest.raises(ReloomError, match="leads out"):
        reloom.convert(source, out, overwrite=True)


def test_a_source_that_is_away_for_a_moment_costs_no_work(source, jobs_run, tmp_path):
    weights, away = source / "model.safetensors", tmp_path / "away"

    def leave(step, done, total):
        if step == "Writing" and weights.exists():
            weights.rename(away)

    with pytest.raises(ReloomError, match=r"is missing.\n.*--resume"):
        reloom.convert(source, tmp_path / "out", workers=1, progress=leave)
    away.rename(weights)
    first, jobs_run[:] = jobs_run[0], []
    (tmp_path / "out").mkdir()  # as a job script does
    (source / "train.log").touch()
    reloom.convert(source, tmp_path / "out", resume=True)
    assert first not in jobs_run and reloom.diff(source, tmp_path / "out").equal


def test_resuming_a_finished_output_does_nothing(at, source, jobs_run, tmp_path):
    out = at(tmp_path / "out")
    reloom.convert(source, out)
    jobs_run.clear()
    report = reloom.convert(source, out, resume=True, check=True)
    assert report.was_finished and report.checked and not jobs_run
    with pytest.raises(ReloomError, match="not the finished output of this conversion"):
        reloom.convert(source, out, resume=True, dtype="bf16")
    os.truncate(tmp_path / "out/model.safetensors", 100)
    with pytest.raises(ReloomError, match="not the finished output of this conversion"):
        reloom.convert(source, out, resume=True)


def _replace_weights(source, tmp_path):
    """With others of the same size and time."""
    file, other = source / "model.safetensors", shutil.copytree(source, tmp_path / "other")
    with editing_tensors(other) as tensors:
        tensors["model.norm.weight"] += 1
    shutil.copystat(file, other / file.name)
    assert (other / file.name).stat().st_size == file.stat().st_size
    (other / file.name).replace(file)


def test_a_source_is_pinned_from_its_first_read(at, source, tmp_path, monkeypatch):
    model, plan = reloom.open(source), converting.plan_conversion

    def replace_and_plan(*arguments):
        _replace_weights(source, tmp_path)
        if at(""):  # which has no inodes
            os.utime(source / "model.safetensors", (1, 1))
        return plan(*arguments)

    monkeypatch.setattr(converting, "plan_conversion", replace_and_plan)
    for read in (
        lambda: reloom.convert(at(source), tmp_path / "out"),
        next(iter(model.tensors.values())).read,
    ):
        with pytest.raises(ReloomError, match=r"model\.safetensors changed") as refusal:
            read()
        assert refusal.value.code == "source_changed" and not (tmp_path / "out").exists()


def _released_journal(home, source, size, **state):
    """As reloom 0.1.0 left it, with a job recorded whose bytes no later version may take for its own."""
    weights = source / "model.safetensors"
    options = dict.fromkeys(["max_shard_size", "tp", "dtype"]) | {"to": "hf", "from": "hf", "check": False}
    identity = {"source": {str(weights): LocalFiles().stamp(str(weights))}, "plan": "0" * 64, "bytes": size}
    header = {
        "identity": identity | {"options": options | {"set": {}, "drop": []}},
        "run": "0123456789abcdef",
        "files": ["generation_config.json", "model.safetensors", "reloom.json", "config.json"],
        "jobs": {"0": ["", {}], "1": ["", {}]},
        "uploads": {},
        "staged": True,
        "publishing": False,
        "cleared": False,
    }
    (home / header["run"]).mkdir(parents=True)
    (home / header["run"] / "model.safetensors").write_bytes(bytes(size))
    (home / "journal").write_text(json.dumps(header | state) + "\n")


def test_unfinished_work_of_the_released_version_is_started_again(at, source, tmp_path):
    home = tmp_path / ("out/.reloom-partial" if at("") else ".out.reloom-partial")
    _released_journal(home, source, (source / "model.safetensors").stat().st_size)
    report = reloom.convert(source, at(tmp_path / "out"), resume=True)
    assert "started again" in report.warnings[-1] and reloom.diff(source, tmp_path / "out").equal
    assert not home.exists()


@pytest.mark.parametrize("meanwhile", [[], ["job.log"]])
def test_what_the_released_version_had_moved_aside_is_named_and_left_alone(meanwhile, source, tmp_path):
    home, out = tmp_path / ".out.reloom-partial", tmp_path / "out"
    _released_journal(home, source, 9, publishing=True)
    plant(shutil.copytree(source, home / "replaced"), ["README.md"])
    plant(out, meanwhile)
    before = contents(tmp_path)
    with pytest.raises(ReloomError, match=r"reloom-partial/replaced, perhaps with files of yours"):
        reloom.convert(source, out, resume=True, overwrite=True)
    assert contents(tmp_path) == before


def test_a_file_system_without_flock_or_folder_sync(source, tmp_path, monkeypatch):
    fsync, refusals = os.fsync, []

    def no_flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        fsync(descriptor)

    def intrude(*_):
        with pytest.raises(ReloomError, match="Another conversion is writing"):
            reloom.convert(source, tmp_path / "out", resume=True)
        refusals.append(True)

    monkeypatch.setattr(fcntl, "flock", no_flock)
    monkeypatch.setattr(os, "fsync", files_only)
    assert was_killed(lambda: reloom.convert(source, tmp_path / "out", progress=lambda *_: die()))
    with pytest.raises(KeyboardInterrupt):
        reloom.convert(source, tmp_path / "out", resume=True, progress=Stop())
    reloom.convert(source, tmp_path / "out", resume=True, progress=intrude)
    assert refusals and reloom.diff(source, tmp_path / "out").equal
    assert sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_converting_needs_no_call_that_windows_lacks(source, tmp_path, monkeypatch):
    for name in ("preadv", "pread", "pwrite", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    reloom.convert(source, tmp_path / "out", check=True)
    own = [module for name, module in sys.modules.items() if name.startswith("reloom.")]
    assert not [module for module in own if any(value is fcntl for value in vars(module).values())]
