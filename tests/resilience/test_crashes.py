import errno
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import reloom
from reloom import ReloomError
from reloom.cli.main import main
from reloom.compare import check as readback
from reloom.publish import local
from reloom.publish.jobs import Task
from tests.resilience.helpers import Stop, at_change, contents, die, was_killed

LEGACY = {"to": "megatron-legacy", "tp": 2, "workers": 1}  # its zips hold checksums of earlier jobs
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def wanted(source, tmp_path):
    reloom.convert(source, tmp_path / "wanted", **LEGACY)
    return contents(tmp_path / "wanted")


@pytest.mark.thorough
def test_killed_at_every_step_and_resumed(at, source, wanted, tmp_path):
    before, home = contents(source), tmp_path / "home"
    out = home / "out"
    for step in itertools.count():
        shutil.rmtree(home, ignore_errors=True)
        if not was_killed(lambda: (at_change(step, die), reloom.convert(source, at(out), **LEGACY))):  # noqa: B023
            break
        seen = contents(out)
        assert seen == wanted or not seen.get(TRACKER), step
        out.mkdir(parents=True, exist_ok=True)  # as a job script does
        reloom.convert(source, at(out), **LEGACY, resume=True)
        assert contents(out) == wanted, step
        assert not list(home.rglob("*reloom-partial*")), step
    assert step > 20 and contents(source) == before


@pytest.mark.parametrize("syncs", [True, False], ids=["synced", "control"])
def test_the_journal_is_true_after_a_power_cut(syncs, source, wanted, tmp_path, monkeypatch):
    durable, out = tmp_path / "durable", tmp_path / "out"
    durable.mkdir()

    def sync(path):
        if syncs and path.is_file():
            shutil.copy(path, durable / str(path.stat().st_ino))

    def cut_power(step, done, total):
        if step == "Writing" and done > total / 2:
            die()

    monkeypatch.setattr(local, "_sync", sync)
    assert was_killed(lambda: reloom.convert(source, out, **LEGACY, progress=cut_power))
    for file in tmp_path.glob(".out.reloom-partial/*/**/*.pt"):
        kept = durable / str(file.stat().st_ino)
        file.write_bytes(kept.read_bytes() if kept.exists() else bytes(file.stat().st_size))
    with open(tmp_path / ".out.reloom-partial/journal", "ab") as journal:
        journal.write(b'{"jobs":{"7":["",{"\0\0\0')
    reloom.convert(source, out, **LEGACY, resume=True)
    assert (contents(out) == wanted) == syncs


def test_only_unfinished_jobs_are_redone(at, source, wanted, jobs_run, tmp_path):
    reloom.convert(source, at(tmp_path / "whole"), **LEGACY)
    count, recorded = len(jobs_run), []
    jobs_run.clear()

    def stop(step, done, total):
        recorded.extend([step] * (step == "Writing"))
        Stop(share=0.3)(step, done, total)

    with pytest.raises(KeyboardInterrupt) as interrupt:
        reloom.convert(source, at(tmp_path / "out"), **LEGACY, progress=stop)
    assert "--resume" in interrupt.value.__notes__[0]
    first, jobs_run[:] = jobs_run[: len(recorded)], []
    reloom.convert(source, at(tmp_path / "out"), **LEGACY, resume=True)
    assert len(first) > 0 and sorted(first + jobs_run) == list(range(count))
    assert contents(tmp_path / "out") == wanted


def test_a_staged_file_that_has_gone_is_written_again(at, source, wanted, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        reloom.convert(source, at(tmp_path / "home/out"), **LEGACY, progress=Stop())
    min((tmp_path / "home").rglob("*.pt")).unlink()
    reloom.convert(source, at(tmp_path / "home/out"), **LEGACY, resume=True)
    assert contents(tmp_path / "home/out") == wanted


def test_a_full_disk_keeps_the_old_output_and_the_work(source, wanted, tmp_path, monkeypatch):
    out, write, room = shutil.copytree(source, tmp_path / "out"), local._write_range, iter(range(3))

    def fill_up(*arguments):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(ReloomError, match=r"No space left.*\n.*--resume"):
        patch.setattr(local, "_write_range", fill_up)
        reloom.convert(source, out, **LEGACY, overwrite=True)
    assert contents(out) == contents(source)
    reloom.convert(source, out, **LEGACY, overwrite=True, resume=True)
    assert contents(out) == wanted


@pytest.fixture
def in_the_foreground():
    """A shell starts its background jobs with SIGINT ignored, and the test run may be one."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("in_the_foreground")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_says_how_to_resume(number, source, tmp_path, monkeypatch, capsys):
    record = local.LocalDraft.record_jobs
    monkeypatch.setattr(local.LocalDraft, "record_jobs", lambda *a: (record(*a), signal.raise_signal(number)))
    monkeypatch.setattr(sys, "argv", ["reloom", "convert", str(source), str(tmp_path / "out")])
    with pytest.raises(SystemExit) as stop:
        main()
    assert (
        stop.value.code == 130
        and "Interrupted. Run the same command with --resume" in capsys.readouterr().err
    )
    assert not (tmp_path / "out").exists()


def _touch_weights(source):
    os.utime(source / "model.safetensors", (1, 1))
    return {}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_touch_weights, "the source has changed: .*model.safetensors"),
        (lambda source: (source / "vocab.txt").touch() or {}, "the source has changed: .*vocab.txt"),
        (lambda source: {"tp": 1}, "--tp was 2"),
        (lambda source: {"dtype": "bf16"}, "--dtype was not given"),
        (lambda source: {"set": {"rms_norm_eps": 1e-3}}, "--set was not given"),
    ],
)
def test_resuming_another_conversion_is_refused(change, cause, at, source, tmp_path):
    out = at(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        reloom.convert(at(source), out, **LEGACY, progress=Stop())
    options = LEGACY | change(source)
    with pytest.raises(ReloomError, match=cause):
        reloom.convert(at(source), out, **options, resume=True)
    with pytest.raises(ReloomError, match=r"interrupted\. Add --resume"):
        reloom.convert(at(source), out, **options)
    reloom.convert(at(source), out, **options, overwrite=True)
    reloom.convert(at(source), tmp_path / "wanted", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "wanted")


def test_a_source_that_changes_meanwhile_is_refused(at, source, tmp_path):
    with pytest.raises(ReloomError, match="changed while it was being converted"):
        reloom.convert(at(source), at(tmp_path / "out"), progress=lambda *_: _touch_weights(source))
    assert os.listdir(tmp_path) == ["source"]


def test_a_failed_check_publishes_nothing(at, source, tmp_path, monkeypatch):
    check = readback.check_output

    def damage_first(model, source, layout, folder, *rest):
        file = Path(folder.path, "model.safetensors")
        file.write_bytes(file.read_bytes()[:-4] + b"flaw")
        check(model, source, layout, folder, *rest)

    reloom.convert(source, at(tmp_path / "old"), dtype="bf16", check=True)
    old = contents(tmp_path / "old")
    monkeypatch.setattr(readback, "check_output", damage_first)
    for name in ("old", "new"):
        with pytest.raises(ReloomError, match="--check failed"):
            reloom.convert(source, at(tmp_path / name), check=True, overwrite=True)
    assert contents(tmp_path / "old") == old and not (tmp_path / "new").exists()
    assert not list(tmp_path.rglob("*reloom-partial*"))


def test_the_file_that_makes_it_loadable_comes_last(source, tmp_path, monkeypatch):
    run, seen = Task.run, {}

    def look(task):
        seen[task.job.file] = bool(list((tmp_path / "home").rglob("config.json")))
        return run(task)

    monkeypatch.setattr(Task, "run", look)
    reloom.convert(source, tmp_path / "home/out")
    assert [name for name, has_config in seen.items() if has_config] == ["config.json"]
