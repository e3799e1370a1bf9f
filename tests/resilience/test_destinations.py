import os
import shutil
import time
from pathlib import Path

import pytest

import reloom
from reloom import ReloomError
from reloom.publish import lease
from tests.resilience.helpers import contents

BEAT = lease.Lease._beat


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("source", "is the source"),
        ("source/", "is the source"),
        ("source/a/b", "inside the source"),
        ("", "holds"),
    ],
)
def test_overlapping_the_source(name, cause, at, source, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(ReloomError, match=cause):
        reloom.convert(at(source), at(f"{tmp_path}/{name}"), overwrite=True)
    assert contents(tmp_path) == before and not (source / "a").exists()


def test_overlapping_through_links(source, tmp_path):
    (tmp_path / "alias").symlink_to(source)
    with pytest.raises(ReloomError, match="inside the source"):
        reloom.convert(source, tmp_path / "alias/out")
    shutil.copytree(source, tmp_path / "links", copy_function=os.symlink)
    with pytest.raises(ReloomError, match="which the conversion reads"):
        reloom.convert(tmp_path / "links", source, overwrite=True)


def test_a_folder_beside_a_source_file_is_fine(source):
    reloom.convert(source / "model.safetensors", source / "out")
    assert (source / "out/config.json").exists()


@pytest.mark.parametrize("stray", ["thesis.tex", "download.safetensors"])
def test_overwrite_spares_what_is_not_a_checkpoint(stray, at, source, tmp_path):
    (tmp_path / "home").mkdir()
    shutil.copy(source / "model.safetensors", tmp_path / "home" / stray)
    with pytest.raises(ReloomError, match=f"not a checkpoint.*{stray}"):
        reloom.convert(source, at(tmp_path / "home"), overwrite=True)
    with pytest.raises(ReloomError, match="is a file"):
        reloom.convert(source, at(tmp_path / "home" / stray), overwrite=True)
    assert os.listdir(tmp_path / "home") == [stray]


def test_overwrite_leaves_no_old_file(at, source, tmp_path):
    reloom.convert(source, at(tmp_path / "out"), "megatron")
    with pytest.raises(ReloomError, match="already exists"):
        reloom.convert(source, at(tmp_path / "out"), resume=True)
    report = reloom.convert(source, at(tmp_path / "out"), overwrite=True)
    assert sorted(os.listdir(tmp_path / "out")) == sorted([*report.files, "reloom.json"])


def test_a_link_stays_a_link(source, tmp_path):
    (tmp_path / "big-disk/out").mkdir(parents=True)
    (tmp_path / "out").symlink_to(tmp_path / "big-disk/out")
    reloom.convert(source, tmp_path / "out", overwrite=True)
    assert (tmp_path / "out").is_symlink() and (tmp_path / "big-disk/out/config.json").exists()


def test_a_folder_that_appears_meanwhile_is_kept(source, tmp_path):
    def appear(*_):
        (tmp_path / "out/notes").mkdir(parents=True, exist_ok=True)

    reloom.convert(source, tmp_path / "out", progress=appear)
    assert (tmp_path / "out/notes").is_dir() and reloom.diff(source, tmp_path / "out").equal


def test_a_checkpoint_that_appears_meanwhile_is_kept_and_so_is_the_work(source, tmp_path):
    def appear(*_):
        shutil.copytree(source, tmp_path / "out", dirs_exist_ok=True)

    with pytest.raises(ReloomError, match=r"already exists.*\n.*--resume"):
        reloom.convert(source, tmp_path / "out", dtype="bf16", progress=appear)
    assert contents(tmp_path / "out") == contents(source)


def test_too_little_room_is_refused_before_writing(source, tmp_path, jobs_run, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ReloomError, match=r"needs [\d,]+ more bytes, and its disk has 1,000 free.$"):
        reloom.convert(source, tmp_path / "out")
    assert not jobs_run and os.listdir(tmp_path) == ["source"]


def test_a_second_run_is_refused(at, source, tmp_path, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_beat", BEAT)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)
    refusals = []

    def intrude(*_):
        if not refusals:
            with pytest.raises(ReloomError, match="Another conversion is writing") as refusal:
                reloom.convert(source, at(tmp_path / "out"), overwrite=True, resume=True)
            refusals.append(refusal)

    reloom.convert(source, at(tmp_path / "out"), progress=intrude)
    assert refusals and reloom.diff(source, tmp_path / "out").equal


def test_a_run_that_lost_its_lease_stops(source, tmp_path):
    lock = tmp_path / "out/.reloom-partial/lock"
    with pytest.raises(ReloomError, match="Another conversion has taken"):
        reloom.convert(
            source, f"store://{tmp_path}/out", progress=lambda *_: lock.write_text(str(time.time()))
        )
    assert lock.exists() and not (tmp_path / "out/config.json").exists()


def test_a_url_in_a_path_object_makes_no_local_folder(source):
    with pytest.raises(ReloomError, match="lost a slash"):
        reloom.convert(source, Path("s3://bucket/out"))
