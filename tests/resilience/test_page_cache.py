"""A conversion drops from the page cache what it brought in, and nothing else."""

import errno
import mmap
import os
import sys

import numpy as np
import pytest

import reloom
from benchmarks.synthetic import hf_shapes, write_hf
from reloom.conversion import publishing
from reloom.publish import jobs, local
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


def test_output_is_dropped_only_after_its_flush_and_often_enough(model, tmp_path, monkeypatch):
    events, sync = [], local._sync
    monkeypatch.setattr(publishing, "_MOST_UNFLUSHED_BYTES", 3 << 20)
    monkeypatch.setattr(local, "_sync", lambda path: (sync(path), events.append(path.stat().st_ino)))
    monkeypatch.setattr(local, "evict", lambda descriptor: events.append(-os.fstat(descriptor).st_ino))
    reloom.convert(model, tmp_path / "out")
    assert events.count(-(tmp_path / "out/model.safetensors").stat().st_ino) >= 3
    assert all(events[at - 1] == -event for at, event in enumerate(events) if event < 0)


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
