"""However a save is cut into chunks, it is the same model, and a damaged or unfinished one is refused."""

import gc
import json
import random
import shutil
import sys
import weakref
from collections import Counter

import pytest

import reloom
from reloom.containers.tensor_stores import Store
from reloom.storage.scratch import ScratchFile
from tests.conversion.test_watching import watch
from tests.differences import differs
from tests.files import editing_json, run_main
from tests.maxtext.cases import source
from tests.maxtext.saves import FORMS, MOE, halves, restored


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """`start` is a model with biases and experts, and `plain` is that as reloom writes it."""
    folder = tmp_path_factory.mktemp("maxtext")
    reloom.convert(source(folder / "start", "gpt_oss", num_local_experts=4), folder / "plain", "maxtext")
    return folder


@pytest.fixture
def through_files(monkeypatch):
    monkeypatch.setattr("reloom.tensor.compressed._KEPT_IN_MEMORY", 0)
    monkeypatch.setattr("reloom.workers.source_order.STAGE_BYTES", 1)


def refusal(path, work, match):
    with pytest.raises(reloom.ReloomError, match=match) as caught:
        reloom.convert(path, work / "never-written", config=work / "start")
    return caught.value.code


@pytest.mark.parametrize("seed", range(4))
def test_any_chunks_give_the_same_model(seed, work, tmp_path, through_files):
    chance = random.Random(seed)

    def chunks_of(shape):
        return [chance.choice([size, size, -(-size // 2), size // 3 + 1]) for size in shape]

    save = restored(work / "plain/0", tmp_path / "7", FORMS[seed], chunks_of, scan_axis=seed % 2)
    found = reloom.diff(work / "start", save, config=work / "start")
    assert found.equal and not found.largest_error


@pytest.mark.parametrize("to", ["hf", "dcp", "megatron-legacy"])
def test_each_chunk_is_unpacked_once_to_write_and_once_to_check(
    to, work, tmp_path, through_files, monkeypatch
):
    save = restored(work / "plain/0", tmp_path / "0", "ocdbt", halves)
    reads, files, most = Counter(), weakref.WeakSet(), [0]

    def read(store, box, order, real=Store.read):
        reads[store.name, box] += 1
        return real(store, box, order)

    def add(file, data, real=ScratchFile.add):
        files.add(file)
        most[0] = max(most[0], len(files))
        return real(file, data)

    monkeypatch.setattr(Store, "read", read)
    monkeypatch.setattr(ScratchFile, "add", add)
    monkeypatch.setattr("reloom.publish.jobs.plan_jobs.__defaults__", (1000,))
    reloom.convert(save, tmp_path / "out", to, config=work / "start", check=True, workers=3)
    assert set(reads.values()) == {2}
    # Only a writer of checksums comes back to an array, for the end of each tensor.
    assert to != "hf" or most[0] < len({name for name, _ in reads}) / 3
    gc.collect()
    assert not files and sorted(path.name for path in tmp_path.iterdir()) == ["0", "out"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("harm", ["lost", "cut"])
def test_a_lost_or_cut_chunk_is_never_zeros(form, harm, work, tmp_path):
    save = restored(work / "plain/0", tmp_path / "0", form, halves)
    chunks = save.glob("items/d/*" if form == "ocdbt" else "items/*.wo/**/[0-9]*")
    file = max(filter(lambda path: path.is_file(), chunks), key=lambda path: (path.stat().st_size, path))
    file.unlink() if harm == "lost" else file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert refusal(save, work, "damaged") == "damaged"


def test_an_older_save_may_lack_a_chunk_of_zeros_or_have_lost_one(work, tmp_path):
    save = restored(work / "plain/0", tmp_path / "0", "zarr2", halves)
    with editing_json(save / "items/_METADATA") as tree:
        del tree["store_array_data_equal_to_fill_value"]
    (save / "items/params.params.decoder.decoder_norm.scale/1").unlink()
    assert "decoder_norm" in differs(save, "absent-chunks", config=work / "start")


def test_a_runs_saves(work, tmp_path):
    for name in ("9", "10", "11", "12.orbax-checkpoint-tmp"):
        shutil.copytree(work / "plain/0", tmp_path / "run/checkpoints" / name)
    (newest := tmp_path / "run/checkpoints/11").joinpath("commit_success.txt").unlink()
    (newest / "_CHECKPOINT_METADATA").write_text(json.dumps({"commit_timestamp_nsecs": None}))
    for path in ("run", "run/checkpoints", "run/checkpoints/10/items"):
        assert reloom.open(tmp_path / path).source.iteration == "10"
    assert refusal(newest, work, "no commit_success.txt") == "unfinished_save"
    assert refusal(newest.with_name("12.orbax-checkpoint-tmp"), work, "temporary name") == "unfinished_save"
    reloom.convert(tmp_path / "run", tmp_path / "out", iterations="all")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["10", "9"]


def test_watch_waits_for_orbax_to_rename_a_save(work, tmp_path, monkeypatch):
    def exports():
        return sorted(config.parent.name for config in tmp_path.glob("out/*/config.json"))

    def events():
        yield
        newest = shutil.copytree(work / "plain/0", saves / "10.orbax-checkpoint-tmp")
        yield from [None] * 3
        assert exports() == ["9"]
        newest.rename(saves / "10")
        yield from [None] * 3

    saves = shutil.copytree(work / "plain/0", tmp_path / "run/checkpoints/9").parent
    assert watch(monkeypatch, events(), tmp_path / "run", tmp_path / "out")[0] == 130
    assert exports() == ["10", "9"]


def test_the_parts_of_the_processes_must_have_been_joined(work, tmp_path):
    save = shutil.copytree(MOE / "checkpoint/2", tmp_path / "2")
    (save / "items/manifest.ocdbt").unlink()
    assert refusal(save, work, "joins the parts") == "unfinished_save"


def test_overwrite_leaves_nothing_of_the_former_save(work, tmp_path):
    reloom.convert(work / "start", tmp_path / "out", "maxtext", unscanned=True)
    status, shown, _ = run_main("convert", work / "start", tmp_path / "out", "--to", "maxtext", "--overwrite")
    assert status == 0 and f"load_parameters_path={tmp_path}/out/0/items" in shown
    listed = [
        sorted(path.relative_to(top) for path in top.rglob("*")) for top in (tmp_path / "out", work / "plain")
    ]
    assert listed[0] == listed[1]


def test_only_plain_chunks_need_no_tensorstore(work, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert reloom.diff(work / "start", work / "plain").equal
    refusal(MOE / "checkpoint", work, "`maxtext` extra")
