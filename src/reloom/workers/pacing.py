"""Finds how many threads the storage rewards, by trying more whenever the cores are left idle."""

import os
import time
from collections.abc import Callable

_BUSY = 0.75  # of the cores; beyond this, more threads have nothing to run on
_IDLE = 0.25  # of the cores; below this, doubling is too timid
_WORTHWHILE = 1.15  # the gain in speed that keeps the added threads
_SHORTEST_ROUND = 0.1  # seconds
_ROUNDS_OF_REST = 8  # after a trial that failed, perhaps only because its items were harder


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pace:
    """`count` is how many items to run at once. It is reconsidered after each round of about that many."""

    def __init__(
        self,
        count: int,
        most: int,
        cores: int,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.process_time,
    ) -> None:
        self.count, self.most, self.clock = count, most, clock
        self._cores, self._cpu_clock = cores, cpu_clock
        self.restart()

    def restart(self) -> None:
        """Call this for work of another kind, whose speed cannot be compared with that so far."""
        self._before_trial: tuple[int, float] | None = None  # the count, and its speed
        self._rest = 0
        self._begin_round()

    def _begin_round(self) -> None:
        self._began, self._cpu_began = self.clock(), self._cpu_clock()
        self._items = self._work = 0
        self._seconds = 0.0  # that the storage as a whole gave to those items

    def note(self, began: float, work: int, running: int) -> None:
        """Notes that an item of `work` bytes, begun at `began`, has ended as one of `running`."""
        now = self.clock()
        if began < self._began:  # under another count
            return
        self._items, self._work = self._items + 1, self._work + work
        self._seconds += (now - began) / running
        if self._items >= running and self._seconds and now - self._began >= _SHORTEST_ROUND:
            load = (self._cpu_clock() - self._cpu_began) / (now - self._began) / self._cores
            self._reconsider(self._work / self._seconds, load)
            self._begin_round()

    def _reconsider(self, speed: float, load: float) -> None:
        before, self._before_trial = self._before_trial, None
        if before and speed < before[1] * _WORTHWHILE:
            self.count, self._rest = before[0], _ROUNDS_OF_REST
        elif self._rest:
            self._rest -= 1
        elif load < _BUSY and self.count < self.most:
            self._before_trial = self.count, speed
            self.count = min(self.most, self.count * (4 if load < _IDLE else 2))
