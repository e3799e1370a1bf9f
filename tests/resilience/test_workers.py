import threading
import time

import pytest

from reloom.storage.location import Location
from reloom.tensor.dtypes import BFLOAT16
from reloom.tensor.stored import stored
from reloom.workers.pacing import Pace
from reloom.workers.threads import Demand, Threads, spread


def counts_on(seconds_of_an_item, cpu_of_an_item, cores):
    """How many run in each round, on a storage where an item's time depends on that number."""
    now = cpu = 0.0
    pace, counts = Pace(min(4, cores), 16, cores, lambda: now, lambda: cpu), []
    for _ in range(40):
        counts.append(count := pace.count)
        began, now, cpu = now, now + seconds_of_an_item(count), cpu + count * cpu_of_an_item
        for _ in range(count):
            pace.note(began, 100, count)
    return counts


@pytest.mark.parametrize(
    ("seconds", "cpu", "cores", "usual", "most"),
    [
        pytest.param(lambda count: 1.0, 0.01, 2, 16, 16, id="latency"),
        pytest.param(lambda count: count / 2, 0.01, 2, 2, 8, id="a full disk"),
        pytest.param(lambda count: max(1, count / 8), 0.01, 2, 8, 16, id="eight servers"),
        pytest.param(lambda count: count / 2, 1.0, 2, 2, 2, id="busy cores"),
        pytest.param(lambda count: 1.0, 1.0, 64, 16, 16, id="many cores"),
    ],
)
def test_threads_are_added_while_they_pay(seconds, cpu, cores, usual, most):
    counts = counts_on(seconds, cpu, cores)
    assert counts.count(usual) > 30 and max(counts) == most


def most_at_once(threads, demand, items):
    running, seen = set(), []

    def work(item):
        running.add(item)
        time.sleep(0.02)
        seen.append(len(running))
        running.remove(item)

    assert sorted(item for item, _ in spread(work, range(items), threads, lambda _: demand)) == [
        *range(items)
    ]
    return max(seen)


MATRIX = stored(Location("/unread"), 0, (8192, 8192), BFLOAT16)
PLAIN, TRANSPOSED = (Demand.of(32 << 20, [tensor]) for tensor in (MATRIX, MATRIX.transpose()))


def test_waiting_brings_more_threads_unless_their_number_was_given():
    assert most_at_once(Threads(), PLAIN, 120) > 4
    assert most_at_once(Threads(3), PLAIN, 30) == 3


def test_large_buffers_share_a_budget_that_grows_with_the_number_given():
    assert most_at_once(Threads(4), TRANSPOSED, 12) == 3
    assert most_at_once(Threads(), TRANSPOSED, 30) <= 3
    assert most_at_once(Threads(8), TRANSPOSED, 24) == 6
    assert most_at_once(Threads(4), Demand(1, 1 << 40), 3) == 1


def test_nothing_starts_after_an_error_and_no_thread_is_left():
    started, before = [], threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(spread(lambda n: started.append(n) or 1 / n, [2, 1, 0, 5], Threads(1), lambda _: PLAIN))
    assert started == [2, 1, 0] and threading.active_count() <= before
