"""A conversion drops from the page cache what it brought in, and nothing else."""

import ctypes
import errno
import mmap
import os
import sys
import threading

import numpy as np
import pytest

import reloom
from benchmarks.synthetic import hf_shapes, write_hf
from reloom.publish import jobs, local, recorder
from reloom.storage import page_cache
from reloom.workers.threads import Demand, Threads, _Run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells what is cached.")
PAGE = mmap.PAGESIZE
LLAMA = {"model_type": "llama", "vocab_size": 3000, "hidden_size": 256, "intermediate_size": 704}
LLAMA |= {"num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 4}
KEPT = 1 << 20


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It has 12 MB, and everything is scaled down to suit."""
    monkeypatch.setattr(page_cache, "KEPT_BYTES", KEPT)
    monkeypatch.setattr(page_cache, "_recent", page_cache._Recent())
    monkeypatch.setattr(local, "_SMALL_OUTPUT_BYTES", 0)
    monkeypatch.setattr(local, "plan_jobs", lambda files: jobs.plan_jobs(files, 2 << 20))
    monkeypatch.setattr(local.LocalDraft, "journal_seconds", float("inf"))
    return write_hf(tmp_path / "model", LLAMA, hf_shapes(LLAMA))


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {}), (1, {"to": "megatron-legacy", "tp": 4, "check": True}), (2, {"quantize": "int4"})],
)
def test_only_pages_that_were_absent_are_dropped(seed, options, model, tmp_path, monkeypatch):
    status = (model / "model.safetensors").stat()
    count, real = -(-status.st_size // PAGE), page_cache._cached_pages
    lengths = np.random.default_rng(seed).integers(1, 60, count)
    before = np.repeat(np.arange(count) % 2 == 0, lengths)[:count]
    cached, dropped = before.copy(), np.zeros(count, bool)

    def is_source(descriptor):
        return os.path.samestat(os.fstat(descriptor), status)

    def pages(descriptor, offset, length):
        if not is_source(descriptor):
            return real(descriptor, offset, length)
        return cached[offset // PAGE :][: -(-length // PAGE)].tobytes() or b"\0"

    def advise(descriptor, offset, length, advice):
        if is_source(descriptor):
            assert length and not offset % PAGE and not length % PAGE
            cached[offset // PAGE :][: length // PAGE] = False
            dropped[offset // PAGE :][: length // PAGE] = True

    def will_read(file, descriptor, start, stop, noting=page_cache.CachedFile.will_read):
        noting(file, descriptor, start, stop)
        if is_source(descriptor):
            cached[start // PAGE : stop // PAGE + 20] = True  # The kernel reads ahead.

    monkeypatch.setattr(page_cache, "_CELL_BYTES", 16 * PAGE)
    monkeypatch.setattr(page_cache, "_cached_pages", pages)
    monkeypatch.setattr(page_cache.CachedFile, "will_read", will_read)
    monkeypatch.setattr(page_cache, "KEPT_BYTES", 2 * KEPT)  # It must be more than one read.
    monkeypatch.setattr(os, "posix_fadvise", advise)
    reloom.convert(model, tmp_path / "out", workers=1, **options)
    assert not (dropped & before).any()
    assert (cached & ~before).sum() * PAGE < 2.5 * KEPT < (~before).sum() * PAGE / 2


def test_the_kernel_gives_up_the_output(model, tmp_path):
    def cached(file, evicting=False):
        with open(file, "rb") as opened:
            if evicting:
                os.fsync(opened.fileno())
                page_cache.evict(opened.fileno())
            return sum(page_cache._cached_pages(opened.fileno(), 0, file.stat().st_size)) * PAGE

    if cached(model / "model.safetensors", evicting=True):
        pytest.skip("This file system lives in memory.")
    reloom.convert(model, tmp_path / "out")
    assert cached(tmp_path / "out/model.safetensors") < KEPT


def test_output_that_only_a_flush_frees_is_flushed_often_enough(model, tmp_path, monkeypatch):
    def evict(descriptor, *part):
        if not part:
            events.append(-os.fstat(descriptor).st_ino)

    events, sync = [], local._sync
    monkeypatch.setattr(local, "write_out", lambda *_: False)
    monkeypatch.setattr(recorder, "_MOST_CACHED_BYTES", 3 << 20)
    monkeypatch.setattr(local, "_sync", lambda path: (sync(path), events.append(path.stat().st_ino)))
    monkeypatch.setattr(local, "evict", evict)
    reloom.convert(model, tmp_path / "out")
    assert events.count(-(tmp_path / "out/model.safetensors").stat().st_ino) >= 3
    assert all(events[at - 1] == -event for at, event in enumerate(events) if event < 0)


@pytest.mark.parametrize("failing", range(1, 5))
def test_a_write_that_the_disk_lost_is_done_again_on_resuming(failing, model, tmp_path, monkeypatch):
    """The error may come with a later job than the one that it is of, and the next flush then succeeds."""

    def wait(descriptor, offset, length, flags):
        if length > 1 << 19:
            ranges.append((offset, length))
        if len(ranges) <= failing:
            return 0
        with open(f"/proc/self/fd/{descriptor}", "r+b") as file:
            os.pwrite(file.fileno(), bytes(ranges[-2][1]), ranges[-2][0])
        ctypes.set_errno(errno.EIO)
        return -1

    ranges = []
    with monkeypatch.context() as patch:
        patch.setattr(page_cache._libc(), "sync_file_range", wait)
        with pytest.raises(reloom.ReloomError, match="cannot be written: Input/output error"):
            reloom.convert(model, tmp_path / "out", workers=1)
    reloom.convert(model, tmp_path / "out", resume=True)
    assert reloom.diff(model, tmp_path / "out").equal


def test_jobs_go_on_during_a_flush_and_none_is_recorded_once_it_has_failed(model, tmp_path, monkeypatch):
    def let_go(draft, job):
        taken.append(job)
        if len(taken) == 3:
            went_on.set()
        return True

    def sync(path, real=local._sync):
        if path.name == "model.safetensors" and not flushes:
            flushes.append(went_on.wait(10))
            raise OSError(errno.EIO, "The disk failed")
        real(path)

    def record(draft, real=local.LocalDraft.record, **changes):
        recorded.extend(changes.get("jobs", ()) if flushes else ())
        real(draft, **changes)

    taken, flushes, recorded, went_on = [], [], [], threading.Event()
    monkeypatch.setattr(local.LocalDraft, "journal_seconds", 0)
    monkeypatch.setattr(local.LocalDraft, "let_go", let_go)
    monkeypatch.setattr(local.LocalDraft, "record", record)
    monkeypatch.setattr(local, "_sync", sync)
    with pytest.raises(reloom.ReloomError, match="The disk failed"):
        reloom.convert(model, tmp_path / "out", workers=1)
    assert flushes == [True] and not recorded


def test_writers_wait_for_a_caller_that_is_flushing():
    threads = Threads(4)
    run = _Run(threads, abs, [(item, Demand(1, 1, threads.cache // 5)) for item in range(40)])
    for taken, _ in enumerate(run.results()):
        assert len(run._waiting) >= 40 - taken - 5
    assert taken == 39


@pytest.mark.parametrize("lack", ["no advice", "advice fails", "no mapping", "hidden", "hidden, old kernel"])
def test_the_bytes_are_the_same_where_a_call_is_missing(lack, model, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EOPNOTSUPP, "no")

    def partly(descriptor, buffers, offset, flags, read=os.preadv):
        uncached.append(flags)
        return read(descriptor, [buffers[0][: len(buffers[0]) // 3]], offset)

    uncached, answer = [], b"" if lack == "no mapping" else b"\1" if "hidden" in lack else b"\0"
    monkeypatch.setattr(page_cache, "_cached_pages", lambda _, at, size: answer * -(-size // PAGE))
    monkeypatch.setattr(os, "preadv", partly if lack == "hidden" else refuse)
    monkeypatch.setattr(os, "posix_fadvise", refuse)
    if lack == "no advice":
        monkeypatch.delattr(os, "posix_fadvise")
    reloom.convert(model, tmp_path / "out", to="megatron")
    assert bool(uncached) == (lack == "hidden")
    monkeypatch.undo()
    assert reloom.diff(model, tmp_path / "out").equal


def test_each_conversion_of_an_open_model_looks_at_the_cache_afresh(model, tmp_path, monkeypatch):
    def pages(descriptor, offset, length):
        return (state if offset < os.fstat(descriptor).st_size else b"\0") * -(-length // PAGE)

    opened, dropped = reloom.open(model), []
    monkeypatch.setattr(page_cache, "_cached_pages", pages)
    monkeypatch.setattr(page_cache.CachedFile, "restore", lambda file, cells: dropped.append(cells))
    for state in (b"\0", b"\1"):
        monkeypatch.setattr(page_cache, "_recent", page_cache._Recent())
        dropped.clear()
        reloom.convert(opened, tmp_path / state.hex())
        assert bool(dropped) == (state == b"\0")
