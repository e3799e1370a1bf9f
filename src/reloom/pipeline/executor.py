"""Runs jobs and checks on threads. Reads, writes, checksums and numpy all release the GIL."""

import os
from collections.abc import Callable, Generator, Sequence
from typing import Protocol, TypeAlias

from reloom.storage.threads import Item, Result, in_threads

Progress: TypeAlias = Callable[[str, int, int], None]  # the step's name, bytes done, bytes in all

MAX_WORKERS = 24  # each keeps up to nine files open, and the process stays under 256


class Cluster(Protocol):
    def run(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[tuple[Item, Result]]:
        """Like `in_threads`. `work` and the items are pickled."""


Workers: TypeAlias = int | Cluster  # a number of threads, or other machines


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(4, cores)  # more rarely outrun the storage, and each holds a block of up to 32 MB


def spread(
    work: Callable[[Item], Result], items: Sequence[Item], workers: Workers
) -> Generator[tuple[Item, Result]]:
    return in_threads(work, items, workers) if isinstance(workers, int) else workers.run(work, items)
