import itertools
import json
from contextlib import suppress
from pathlib import Path

import pytest
import s3fs

import reloom
from benchmarks.s3_server import PROGRAMS
from reloom import ReloomError
from reloom.compare import check as readback
from reloom.publish import lease
from reloom.publish import s3 as s3_drafts
from reloom.storage.remote import RemoteFiles
from tests.files import command
from tests.frameworks.cluster.objects import objects, same, uploads
from tests.resilience.helpers import Stop, contents, die, was_killed, weights
from tests.state.cases import RELAYS, RESUMING, checkpoint, unrecorded

BEAT = lease.Lease._beat
CHANGES = ("put_", "delete_", "create_", "upload_", "complete_", "copy_", "abort_")


@pytest.fixture
def calls(monkeypatch):
    """The method and key of each request."""
    made, call = [], s3fs.S3FileSystem._call_s3

    async def noting(self, method, *arguments, **options):
        made.append((method, options.get("Key")))
        for watch in made_watchers:
            watch(method)
        return await call(self, method, *arguments, **options)

    made_watchers = []
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", noting)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", s3fs.core.sync_wrapper(noting))
    s3fs.S3FileSystem.clear_instance_cache()
    yield made, made_watchers
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.mark.parametrize("options", [{"to": "megatron"}, {"to": "megatron-legacy", "tp": 2}])
def test_to_the_bucket_and_within_it(options, s3, prefix, large, tmp_path, monkeypatch):
    reloom.convert(large, tmp_path / "there", **options)
    reloom.convert(tmp_path / "there", tmp_path / "back", max_shard_size="100MB")
    reloom.convert(large, f"{prefix}/there", **options)
    assert same(objects(s3, f"{prefix}/there"), contents(tmp_path / "there"))

    sizes, read = [], RemoteFiles._range
    monkeypatch.setattr(RemoteFiles, "_range", lambda *a: (data := read(*a), sizes.append(len(data)))[0])
    report = reloom.convert(f"{prefix}/there", f"{prefix}/back", max_shard_size="100MB")
    back = objects(s3, f"{prefix}/back")
    assert json.loads(back.pop("reloom.json"))["source"] == f"{prefix}/there"
    assert same(back, weights(tmp_path / "back"))
    assert sum(sizes) < 1.2 * sum(report.files.values()) and len(sizes) < 250
    assert not uploads(s3, prefix) and not [key for key in s3.find(prefix) if "partial" in key]


@pytest.mark.parametrize(("name", "layout"), RELAYS)
def test_the_optimizers_state_is_interrupted_and_resumed(name, layout, s3, prefix, tmp_path):
    options = {**RESUMING, "check": True, **unrecorded(name)}
    reloom.convert(checkpoint(name), tmp_path / "wanted", layout, **options)
    with pytest.raises(KeyboardInterrupt):
        reloom.convert(checkpoint(name), prefix, layout, **options, progress=Stop())
    reloom.convert(checkpoint(name), prefix, layout, **options, resume=True)
    assert same(objects(s3, prefix), contents(tmp_path / "wanted"))


@pytest.mark.parametrize("check", [False, True])
def test_cut_off_at_every_request_while_replacing(check, s3, prefix, tiny, calls, tmp_path):
    reloom.convert(tiny, tmp_path / "wanted", dtype="bf16")
    foreign = {"notes/file": b"mine"}
    old = contents(tiny) | foreign | {"model-00001-of-00002.safetensors": b"stale"}
    wanted = contents(tmp_path / "wanted") | foreign

    def convert(**more):
        reloom.convert(tiny, out, dtype="bf16", overwrite=True, check=check, workers=1, **more)

    def was_cut_off(step):
        """No request gets through from the `step`th change on, which is all that a server sees of a kill."""
        changes = []

        def watch(method):
            changes.extend([method] * method.startswith(CHANGES))
            if len(changes) > step:
                raise PermissionError("killed")

        calls[1].append(watch)
        with suppress(ReloomError):
            convert()
        calls[1].clear()
        return len(changes) > step

    # With --check the early steps are the same, and tests/resilience kills each step of copying into place.
    for step in itertools.count(14, 3) if check else itertools.count():
        out = f"{prefix}/{step}"
        s3.pipe({f"{out}/{name}": data for name, data in old.items()})
        if not was_cut_off(step):
            break
        seen = objects(s3, out)
        assert foreign.items() <= seen.items(), step
        assert seen.items() <= old.items() or seen.items() <= wanted.items(), step
        assert seen == wanted or seen.get("config.json") != wanted["config.json"], step
        calls[0].clear()
        convert(resume=True)
        if seen not in (old, wanted):
            assert "upload_part" not in dict(calls[0]), "the old output went before the new one was whole"
        assert objects(s3, out) == wanted and len(s3.find(out)) == len(wanted), step
    assert step > 20


def test_killed_and_resumed(s3, prefix, tiny, tmp_path):
    assert was_killed(lambda: reloom.convert(tiny, prefix, progress=lambda *_: die()))
    assert not objects(s3, prefix)
    reloom.convert(tiny, prefix, resume=True)
    reloom.convert(tiny, tmp_path / "wanted")
    assert objects(s3, prefix) == contents(tmp_path / "wanted") and not uploads(s3, prefix)


def test_resuming_uploads_only_what_is_missing(s3, prefix, large, calls, tmp_path, monkeypatch):
    if (PROGRAMS / "weed").exists():  # moto's pages skip parts when their numbers have gaps
        monkeypatch.setattr(s3_drafts, "PARTS_PER_PAGE", 2)
    reloom.convert(large, tmp_path / "wanted", "megatron-legacy")
    reloom.convert(large, f"{prefix}/whole", "megatron-legacy")
    count, done = [method for method, _ in calls[0]].count("upload_part"), []

    def progress(*arguments):
        done.append(arguments)
        Stop(share=0.6)(*arguments)

    with pytest.raises(KeyboardInterrupt):
        reloom.convert(large, f"{prefix}/out", "megatron-legacy", progress=progress)
    assert not objects(s3, f"{prefix}/out") and len(done) > 2
    calls[0].clear()
    reloom.convert(large, f"{prefix}/out", "megatron-legacy", resume=True)
    assert [method for method, _ in calls[0]].count("upload_part") == count - len(done)
    assert [key for method, key in calls[0] if method.startswith("complete")][-1].endswith("iteration.txt")
    assert same(objects(s3, f"{prefix}/out"), contents(tmp_path / "wanted"))


def test_uploads_that_expired_are_made_again(s3, prefix, tiny, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        reloom.convert(tiny, prefix, progress=Stop())
    pending = uploads(s3, prefix)
    assert pending
    for upload in pending:
        s3.abort_mpu("bucket", upload["Key"], upload["UploadId"])
    reloom.convert(tiny, prefix, resume=True)
    reloom.convert(tiny, tmp_path / "wanted")
    assert objects(s3, prefix) == contents(tmp_path / "wanted")


def test_starting_again_aborts_the_old_uploads(s3, prefix, tiny):
    s3.pipe({f"{prefix}/in/{name}": data for name, data in contents(tiny).items()})
    with pytest.raises(KeyboardInterrupt):
        reloom.convert(f"{prefix}/in", f"{prefix}/out", progress=Stop())
    s3.pipe(f"{prefix}/in/model.safetensors", (tiny / "model.safetensors").read_bytes()[:-4] + b"more")
    with pytest.raises(ReloomError, match=r"the source has changed: s3://.*/in/model.safetensors"):
        reloom.convert(f"{prefix}/in", f"{prefix}/out", resume=True)
    reloom.convert(f"{prefix}/in", f"{prefix}/out", overwrite=True)
    assert reloom.diff(f"{prefix}/in", f"{prefix}/out").equal and not uploads(s3, prefix)


def test_a_failed_check_keeps_the_old_output(s3, prefix, tiny, monkeypatch):
    check = readback.check_output

    def damage_first(model, source, layout, folder, *rest):
        file = f"{folder}/model.safetensors"
        s3.pipe(file, s3.cat_file(file)[:-4] + b"flaw")
        check(model, source, layout, folder, *rest)

    reloom.convert(tiny, prefix, dtype="bf16", check=True)
    old = objects(s3, prefix)
    monkeypatch.setattr(readback, "check_output", damage_first)
    with pytest.raises(ReloomError, match="--check failed"):
        reloom.convert(tiny, prefix, check=True, overwrite=True)
    assert objects(s3, prefix) == old and len(s3.find(prefix)) == len(old) and not uploads(s3, prefix)


def test_a_second_run_is_refused(prefix, tiny, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_beat", BEAT)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.5)
    refusals = []

    def intrude(*_):
        if not refusals:
            refusals.append(command("convert", tiny, prefix, "--resume"))

    reloom.convert(tiny, prefix, progress=intrude)
    assert (refusals[0].returncode, refusals[0].stderr) == (
        2,
        f"reloom: Another conversion is writing {prefix} now.\n",
    )


def test_a_listing_of_more_than_one_page(s3, prefix, tiny):
    s3.pipe({f"{prefix}/a-log-{number}": b"" for number in range(1005)})
    s3.pipe({f"{prefix}/{name}": data for name, data in contents(tiny).items()})
    assert reloom.diff(prefix, tiny).equal


def test_an_empty_file_and_odd_characters(s3, prefix, tiny, tmp_path):
    s3.pipe({f"{prefix}/in/{name}": data for name, data in (contents(tiny) | {"merges.txt": b""}).items()})
    out = f"{prefix}/run 1 [é]+%20@x/"
    reloom.convert(f"{prefix}/in/", out)
    reloom.convert(f"{prefix}/in/", out, overwrite=True, check=True)
    reloom.convert(out, tmp_path / "out")
    assert Path(tmp_path, "out/merges.txt").read_bytes() == b"" and reloom.diff(tiny, tmp_path / "out").equal


def test_refusals(s3, prefix, tiny):
    s3.pipe(f"{prefix}/notes/thesis.tex", b"precious")
    for source, destination, cause in [
        (f"{prefix}/nothing", f"{prefix}/out", "nothing does not exist"),
        (f"{prefix}/notes", f"{prefix}/notes/out", "inside the source"),
        (tiny, f"{prefix}/notes", "not a checkpoint"),
        (tiny, f"{prefix}/notes/thesis.tex", "is a file"),
    ]:
        with pytest.raises(ReloomError, match=cause):
            reloom.convert(source, destination, overwrite=True)
    assert len(s3.find(prefix)) == 1


def test_a_column_cut_is_fetched_once(s3, prefix, large, tmp_path, monkeypatch):
    fetched, fetch = [], RemoteFiles._range
    s3.put(f"{large}/", f"{prefix}/source", recursive=True)
    monkeypatch.setattr(s3_drafts, "JOB_BYTES", 8 << 20)
    monkeypatch.setattr(RemoteFiles, "_range", lambda *a: fetched.append(len(data := fetch(*a))) or data)
    reloom.convert(f"{prefix}/source", f"{prefix}/out", to="megatron-legacy", tp=4)
    assert 1 <= sum(fetched) / (large / "model.safetensors").stat().st_size < 1.02
    reloom.convert(large, tmp_path / "out", to="megatron-legacy", tp=4)
    assert same(
        objects(s3, f"{prefix}/out") | {"reloom.json": b""}, contents(tmp_path / "out") | {"reloom.json": b""}
    )
