import errno
import itertools
import os
import shutil
import time

import pytest

import reloom
from reloom import ReloomError
from reloom.publish import jobs
from reloom.storage import kernel_copies
from tests.resilience.helpers import contents, die, was_killed

pytestmark = pytest.mark.skipif(not hasattr(os, "copy_file_range"), reason="Linux alone has the call")
copy_file_range = getattr(os, "copy_file_range", None)


@pytest.fixture
def wanted(source, tmp_path):
    """As it is without the kernel, since every tensor is too small for it."""
    reloom.convert(source, tmp_path / "wanted")
    return contents(tmp_path / "wanted")


@pytest.fixture
def kernel(wanted, monkeypatch):
    """Puts a function in the place of the system call, and gives the list of its calls."""

    def install(copy=copy_file_range):
        calls = []
        monkeypatch.setattr(jobs, "_SHORTEST_COPY", 1)
        monkeypatch.setattr(os, "copy_file_range", lambda *given: (calls.append(given), copy(*given))[1])
        return calls

    return install


def test_unchanged_bytes_are_left_to_the_kernel_in_whole_blocks(kernel, source, wanted, tmp_path):
    calls = kernel()
    reloom.convert(source, tmp_path / "out")
    assert contents(tmp_path / "out") == wanted
    assert sum(count for _, _, count, _, _ in calls) > 0.95 * len(wanted["model.safetensors"])
    block = tmp_path.stat().st_blksize
    assert all(at % block == 0 or at % block + count <= block for _, _, count, _, at in calls)


@pytest.mark.parametrize("answer", [errno.EXDEV, errno.ENOSYS, errno.EPERM, errno.EIO, 0, "missing"])
def test_what_the_kernel_leaves_is_written(answer, kernel, source, wanted, tmp_path, monkeypatch):
    turns = itertools.cycle([True, True, False])

    def falter(source, target, count, *offsets):
        if next(turns):
            return copy_file_range(source, target, min(count, 333), *offsets)  # ends within an element
        if answer:
            raise OSError(answer, os.strerror(answer))
        return 0

    kernel(falter)
    if answer == "missing":
        monkeypatch.delattr(os, "copy_file_range")
    reloom.convert(source, tmp_path / "out")
    assert contents(tmp_path / "out") == wanted


def test_a_source_that_ends_early_is_refused(kernel, source, tmp_path):
    kernel(lambda *given: (os.truncate(source / "model.safetensors", 9000), copy_file_range(*given))[1])
    with pytest.raises(ReloomError, match="cut short"):
        reloom.convert(source, tmp_path / "out", workers=1)
    assert not (tmp_path / "out").exists()


def test_bytes_that_a_checksum_needs_are_read(kernel, source, wanted, tmp_path):
    calls = kernel()
    reloom.convert(source, tmp_path / "zips", "megatron")
    reloom.convert(tmp_path / "zips", tmp_path / "back")
    assert sum(count for _, _, count, _, _ in calls) < len(wanted["model.safetensors"]) / 20


def test_killed_at_a_copy_and_resumed(kernel, source, wanted, tmp_path):
    out = tmp_path / "out"
    for step in itertools.count(1, 5):
        shutil.rmtree(out, ignore_errors=True)
        calls = kernel(lambda *given: die() if len(calls) == step else copy_file_range(*given))  # noqa: B023
        if not was_killed(lambda: reloom.convert(source, out, workers=1)):
            break
        assert not out.exists()
        kernel()
        reloom.convert(source, out, resume=True)
        assert contents(out) == wanted
    assert step > 10


@pytest.mark.parametrize(("seconds", "is_kept"), [(0, True), (1, False)])
def test_a_kernel_that_only_moves_bytes_is_given_up(
    seconds, is_kept, kernel, source, wanted, tmp_path, monkeypatch
):
    calls, clock = kernel(), itertools.count(0, seconds)
    monkeypatch.setattr(kernel_copies, "_TRIAL_BYTES", 1)
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    reloom.convert(source, tmp_path / "out", workers=1)
    assert contents(tmp_path / "out") == wanted and (len(calls) > 6) == is_kept
