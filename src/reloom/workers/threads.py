"""Runs jobs and checks on threads. Reads, writes, checksums and numpy all release the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Generic, NamedTuple, Protocol, TypeAlias

from reloom.errors import require_count
from reloom.storage.location import Location
from reloom.storage.page_cache import sparing_the_cache
from reloom.storage.threads import Item, Result
from reloom.tensor.buffers import reusing_buffers, room_for
from reloom.tensor.lazy import Tensor
from reloom.workers.pacing import Pace, usable_cores

Progress: TypeAlias = Callable[[str, int, int], None]  # the step's name, bytes done, bytes in all

MAX_WORKERS = 24  # each keeps up to nine files open, and the process stays under 256
_FEW_WORKERS = 4  # as many as there are cores start at once, up to this number
_MOST_FOR_PATHS = 16
_MOST_FOR_URLS = 8  # each holds about 100 MB of requests and parts
_MEMORY_PER_WORKER = 30 << 20  # that of four, with the process's own, is under 200 MB
_CACHE_PER_WORKER = 32 << 20
_FEWEST_AHEAD = 10  # Writers may be so many jobs ahead of the disk.
_MOST_TEMPORARIES = 8 << 20  # that filling one block takes


class Demand(NamedTuple):
    work: int  # bytes
    memory: int
    cache: int = 0  # bytes that it leaves in the page cache, until the caller has taken its result

    @classmethod
    def of(cls, work: int, tensors: Iterable[Tensor]) -> "Demand":
        block = max((tensor.buffer_bytes for tensor in tensors), default=0)
        return cls(work, room_for(block) + min(4 * block, _MOST_TEMPORARIES))


class Cluster(Protocol):
    def run(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[tuple[Item, Result]]:
        """It works as `spread` does. `work` and the items are pickled."""


class Threads:
    """`count` threads, or as many as the storage at `places` rewards. They share one budget of memory."""

    def __init__(self, count: int | None = None, places: Iterable[Location] = ()) -> None:
        if count is None:
            most = _MOST_FOR_PATHS if all(place.is_local for place in places) else _MOST_FOR_URLS
            self.pace = Pace(default_workers(), most, usable_cores())
        else:
            self.pace = Pace(count, count, usable_cores())
        self.memory = _MEMORY_PER_WORKER * max(_FEW_WORKERS, count or 0)
        self.cache = _CACHE_PER_WORKER * max(_FEWEST_AHEAD, count or 0)


Workers: TypeAlias = Threads | Cluster


def default_workers() -> int:
    return min(_FEW_WORKERS, usable_cores())


def checked_workers(count: int | None) -> int | None:
    return None if count is None else require_count("--workers", count, MAX_WORKERS)


def spread(
    work: Callable[[Item], Result], items: Sequence[Item], workers: Workers, demand: Callable[[Item], Demand]
) -> Generator[tuple[Item, Result]]:
    """Gives each item with its result, as it finishes. After an error, no further item is started."""
    if isinstance(workers, Threads):
        return _Run(workers, work, [(item, demand(item)) for item in items]).results()
    return workers.run(work, items)


class _Run(Generic[Item, Result]):
    """Items start in order. Each that ends starts the next, since the caller may be busy flushing a disk."""

    def __init__(
        self, threads: Threads, work: Callable[[Item], Result], items: Sequence[tuple[Item, Demand]]
    ) -> None:
        self._pace, self._memory, self._work = threads.pace, threads.memory, work
        self._waiting = deque(items)
        self._running = self._held = 0
        self._cache, self._cached = threads.cache, 0
        self._lock = threading.Lock()
        self._outcomes: SimpleQueue[tuple[Item, Demand, Result] | BaseException] = SimpleQueue()
        self._pool = ThreadPoolExecutor(self._pace.most)

    def results(self) -> Generator[tuple[Item, Result]]:
        count = len(self._waiting)
        self._pace.restart()
        with reusing_buffers(), sparing_the_cache():
            try:
                with self._lock:
                    self._start_threads()
                for _ in range(count):
                    if isinstance(outcome := self._outcomes.get(), BaseException):
                        raise outcome
                    item, demand, result = outcome
                    yield item, result
                    with self._lock:
                        self._cached -= demand.cache
                        self._start_threads()
            finally:
                self._stop()
                self._pool.shutdown()

    def _stop(self) -> None:
        with self._lock:
            self._waiting.clear()

    def _admit(self) -> tuple[Item, Demand] | None:
        if not self._waiting or self._running >= self._pace.count:
            return None
        _, memory, cache = self._waiting[0][1]
        if self._cached and self._cached + cache > self._cache:
            return None
        if self._running and self._held + memory > self._memory:
            return None
        self._running, self._held = self._running + 1, self._held + memory
        self._cached += cache
        return self._waiting.popleft()

    def _start_threads(self) -> None:
        while admitted := self._admit():
            self._pool.submit(self._go_on, admitted)

    @sparing_the_cache()
    def _go_on(self, admitted: tuple[Item, Demand] | None) -> None:
        try:
            while admitted:
                item, demand = admitted
                began = self._pace.clock()
                self._outcomes.put((item, demand, self._work(item)))
                with self._lock:
                    self._pace.note(began, demand.work, self._running)
                    self._running, self._held = self._running - 1, self._held - demand.memory
                    admitted = self._admit()
                    self._start_threads()
        except BaseException as error:
            self._stop()
            self._outcomes.put(error)
