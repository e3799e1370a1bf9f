"""`--watch` beside a run that restarts, rewrites its saves and deletes them."""

import os
import random
import shutil
import subprocess
import sys

import pytest

import reloom
from reloom.compare.inspection import inspect
from reloom.conversion import watching
from reloom.errors import StorageError
from reloom.storage.local import LocalFiles
from tests.files import assert_same_tensors, run_main, tensors_in
from tests.models import build


class Trainer:
    """Writes each file in its turn, and lets the watcher poll in between."""

    def __init__(self, tmp_path):
        self.run, self.scratch, self.model, self.saved = (
            tmp_path / "run",
            tmp_path / "scratch",
            build("llama-tied"),
            {},
        )

    def save(self, step):
        for parameter in self.model.parameters():
            parameter.data += 1
        self.model.save_pretrained(self.scratch, max_shard_size="40KB")
        self.saved.setdefault(step, []).append(tensors_in(self.scratch))
        (self.scratch / "trainer_state.json").write_text(f'{{"global_step": {step}}}')
        (folder := self.run / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
        for file in sorted(self.scratch.iterdir()):
            shutil.copyfile(file, folder / file.name)
            yield

    def saved_at_once(self, *steps):
        for step in steps:
            list(self.save(step))
        return self.run


def watch(monkeypatch, events, *arguments):
    def sleep(_):
        if next(events, "ended") == "ended":
            raise KeyboardInterrupt

    monkeypatch.setattr(watching.time, "sleep", sleep)
    return run_main("convert", *arguments, "--watch")


@pytest.mark.parametrize("seed", range(3))
def test_each_export_is_one_whole_save_and_at_last_the_newest(seed, tmp_path, monkeypatch):
    chance, trainer, out = random.Random(seed), Trainer(tmp_path), tmp_path / "out"

    def events():
        for step in (1, 2, 3, chance.choice([1, 2]), 3, 4):
            for _ in trainer.save(step):
                yield from [None] * chance.randrange(2)
                for folder in out.glob("checkpoint-*"):
                    found, saves = tensors_in(folder), trainer.saved[int(folder.name[-1])]
                    assert any(all(found[name].equal(save[name]) for name in save) for save in saves)
            yield
        shutil.rmtree(trainer.run / "checkpoint-1")
        yield

    status, _, said = watch(monkeypatch, events(), trainer.run, out, "--overwrite")
    assert status == 130 and said.count("does not exist yet") == 1
    for step, saves in trainer.saved.items():
        assert_same_tensors(tensors_in(out / f"checkpoint-{step}"), saves[-1])


def test_an_idle_watch_reads_only_the_newest_save(tmp_path, monkeypatch):
    run, read, real = Trainer(tmp_path).saved_at_once(1, 2, 3, 4), [], LocalFiles.read_ranges

    def events():
        monkeypatch.setattr(
            LocalFiles,
            "read_ranges",
            lambda self, path, ranges: (read.append(path), real(self, path, ranges)),
        )
        yield from [None] * 3

    watch(monkeypatch, events(), run, tmp_path / "out")
    assert set(read) == {str(run / "checkpoint-4/trainer_state.json")}


def test_a_save_that_is_rotated_away_leaves_nothing_and_is_not_waited_for(tmp_path, monkeypatch):
    run = Trainer(tmp_path).saved_at_once(2, 3)
    monkeypatch.setattr(watching.time, "sleep", lambda _: pytest.fail("It waits."))
    monkeypatch.setattr("reloom.publish.local.LocalDraft.journal_seconds", 0)

    def rotate(step, done, total):
        if step == "Writing":
            shutil.rmtree(run / "checkpoint-2", ignore_errors=True)

    with (
        pytest.warns(match="no longer has"),
        pytest.raises(reloom.ReloomError, match=r"Not exported: (1, checkpoint-2)"),
    ):
        reloom.convert(run, tmp_path / "out", watch=True, iterations=[1, 2, 3], progress=rotate, workers=1)
    assert os.listdir(tmp_path / "out") == ["checkpoint-3"]


def test_a_save_of_which_some_shards_are_newer_than_its_last_file_is_not_complete(tmp_path):
    run = Trainer(tmp_path).saved_at_once(1, 2)
    assert (
        (found := inspect(run, {}))["refusal"] is None
        and found["iteration"] == "checkpoint-2"
        and found["tensors"]
    )
    shard = min((run / "checkpoint-2").glob("*.safetensors"))
    os.utime(shard, (later := shard.stat().st_mtime + 600, later))
    assert [save["complete"] for save in inspect(run, {})["saves"]] == [True, False]


def test_a_file_that_storage_withholds_is_not_taken_for_an_unfinished_save(tmp_path, monkeypatch):
    run, real = Trainer(tmp_path).saved_at_once(1, 2), LocalFiles.read_ranges

    def denied(self, path, ranges):
        if path.endswith("checkpoint-2/trainer_state.json"):
            raise StorageError(f"{path} cannot be read: Forbidden.")
        real(self, path, ranges)

    monkeypatch.setattr(LocalFiles, "read_ranges", denied)
    assert run_main("convert", run, tmp_path / "out", "--iterations", "all")[0] == 2
    assert watch(monkeypatch, iter([None] * 2), run, tmp_path / "out")[2].count("Forbidden") == 1


def test_the_exports_of_a_run_that_was_moved_are_still_its_own(tmp_path):
    run = Trainer(tmp_path).saved_at_once(1)
    reloom.convert(run, tmp_path / "out", iterations="all")
    moved = run.rename(tmp_path / "moved")
    assert reloom.convert(moved, tmp_path / "out", iterations="all")[0].was_finished
    for shard in moved.rglob("*.safetensors"):  # Another run may have files of the same sizes and times.
        before, content = shard.stat(), shard.read_bytes()
        shard.write_bytes(content[: len(content) // 2] + bytes(len(content) - len(content) // 2))
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(reloom.ReloomError, match="already exists"):
        reloom.convert(moved, tmp_path / "out", iterations="all")


def test_a_closed_stdout_and_an_unknown_dtype(hf_folder, tmp_path):
    line = [sys.executable, "-m", "reloom", "convert", hf_folder("llama-tied"), tmp_path / "out"]
    assert subprocess.run(line, preexec_fn=lambda: os.close(1)).returncode == 0
    assert '"code": "usage"' in run_main(*line[3:], "--dtype", "int8", "--json")[1]
