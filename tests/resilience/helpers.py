"""Kills conversions at chosen moments, and stands in for a remote file system."""

import itertools
import os
import signal
import sys
import traceback
import warnings
from pathlib import Path
from typing import ClassVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from reloom.publish.base import PARTIAL


def contents(folder):
    """Each file's bytes, work in progress aside."""
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    found = {str(file.relative_to(folder)): file.read_bytes() for file in files}
    return {name: data for name, data in found.items() if PARTIAL not in name}


def weights(folder):
    """`contents` without the report, which names the source."""
    return {name: data for name, data in contents(folder).items() if name != "reloom.json"}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def was_killed(work):
    """Runs `work` in a child process, which must either finish or be killed."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def at_change(step, mishap):
    """Calls `mishap` as this process is about to make its `step`th change to the file system. The list that
    this returns is then no longer empty."""
    steps, reached = itertools.count(), []

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = event in ("os.rename", "os.remove", "os.rmdir") or (
            event == "os.mkdir" and not os.path.exists(arguments[0])
        )
        if (writes or changes) and next(steps) == step:
            reached.append(event)
            mishap()

    sys.addaudithook(watch)
    return reached


class Stop:
    """A progress callback that raises `error` once `share` of the output is written."""

    def __init__(self, error=KeyboardInterrupt, share=0.5):
        self.error, self.share = error, share

    def __call__(self, step, done, total):
        if step == "Writing" and done >= self.share * total:
            raise self.error


class Store(LocalFileSystem):
    """`store:///some/folder`: a local folder that reloom takes for remote. It counts reads, and can fail."""

    protocol = "store"
    reads: ClassVar[list[int]] = []
    faults: ClassVar[list[Exception]] = []  # raised by the next reads of weights

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + str(path).removeprefix("store://").rpartition("@")[2].strip("/")

    def cat_file(self, path, start=None, end=None, **options):
        if self.faults and path.endswith(".safetensors") and start:
            raise self.faults.pop(0)
        data = super().cat_file(path, start, end, **options)
        self.reads.append(len(data))
        return data


fsspec.register_implementation("store", Store)
