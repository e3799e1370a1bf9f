"""Turns many small reads of a remote file into few requests, without fetching much that is not wanted."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

from reloom.storage.shared_reads import SharedReads

Range: TypeAlias = tuple[int, memoryview]
Extent: TypeAlias = tuple[object, int, int]  # a file, and a start and stop in it
# Given a start, the stop that is needed and the stop that is wished for, which may lie past the end.
Fetch: TypeAlias = Callable[[int, int, int], bytes]

REQUEST_BYTES = 8 << 20
GAP_WORTH_A_REQUEST = 64 << 10
_PAGE_BYTES = 32 << 10  # fetched around a small read, since headers are parsed in many such
_HEADER_BYTES = 512 << 10  # a read up to this size is kept: each layout looks at the start of a file
_HELD_BYTES = 40 << 20  # per thread: a job's sources, when it takes from many in turn
_HELD_PIECES = 64
_REQUESTS_AT_ONCE = 8


class _Thread(threading.local):
    def __init__(self) -> None:
        self.foresee: Callable[[], Iterable[Extent]] | None = None
        self.planned: dict[object, list[tuple[int, int]]] = {}  # requests that have not been made yet
        self.held: list[tuple[object, int, bytes]] = []  # the last used comes first
        self.shared: SharedReads | None = None


_thread = _Thread()


@contextmanager
def expecting(foresee: Callable[[], Iterable[Extent]]) -> Iterator[None]:
    """Tells this thread what it is about to read. `foresee` is called only if a remote file is read."""
    _thread.foresee = foresee
    try:
        yield
    finally:
        _thread.foresee, _thread.planned, _thread.held = None, {}, []


@contextmanager
def sharing(shared: SharedReads, user: int) -> Iterator[None]:
    """Within this block, this thread is that user of `shared`."""
    _thread.shared = shared
    try:
        yield
    finally:
        _thread.shared = None
        shared.end(user)


def read_coalesced(file: object, fetch: Fetch, ranges: Iterable[Range]) -> None:
    shared = _thread.shared
    if foresee := _thread.foresee:
        _thread.foresee = None  # first, since foreseeing may read headers
        if shared:
            shared.plan()
        _thread.planned = _requests(each for each in foresee() if not (shared and shared.holds(*each)))
    missed: list[Range] = []
    for offset, buffer in ranges:
        while len(buffer) and (
            piece := _held(file, offset)
            or (shared and shared.read(file, offset, fetch))
            or _planned(file, offset, fetch)
        ):
            count = min(len(buffer), len(piece))
            buffer[:count] = piece[:count]
            offset, buffer = offset + count, buffer[count:]
        missed += [
            (offset + at, buffer[at : at + REQUEST_BYTES]) for at in range(0, len(buffer), REQUEST_BYTES)
        ]
    groups = _neighbours(missed)
    if len(missed) == 1 and len(missed[0][1]) <= _HEADER_BYTES:
        _read_page(file, fetch, *missed[0])
    elif len(groups) == 1:
        _read_group(fetch, groups[0])
    elif groups:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(partial(_read_group, fetch), groups))


def _requests(extents: Iterable[Extent]) -> dict[object, list[tuple[int, int]]]:
    joined: dict[object, list[list[int]]] = {}
    for file, start, stop in sorted(extents, key=lambda extent: extent[1]):
        runs = joined.setdefault(file, [])
        if runs and start <= runs[-1][1] + GAP_WORTH_A_REQUEST:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    return {
        file: [
            (at, min(at + REQUEST_BYTES, stop))
            for start, stop in runs
            for at in range(start, stop, REQUEST_BYTES)
        ]
        for file, runs in joined.items()
    }


def _held(file: object, offset: int) -> memoryview | None:
    """Gives what this thread holds of `file` from `offset` on."""
    for index, (holder, start, data) in enumerate(_thread.held):
        if start <= offset < start + len(data) and holder == file:
            _thread.held.insert(0, _thread.held.pop(index))
            return memoryview(data)[offset - start :]
    return None


def _planned(file: object, offset: int, fetch: Fetch) -> memoryview | None:
    requests = _thread.planned.get(file, [])
    index = bisect_right(requests, offset, key=lambda request: request[0]) - 1
    if index < 0 or offset >= requests[index][1]:
        return None
    start, stop = requests.pop(index)  # never made twice, so a reader that jumps about cannot thrash
    return _hold(file, start, stop, stop, fetch)[offset - start :]


def _hold(file: object, start: int, needed: int, stop: int, fetch: Fetch) -> memoryview:
    held = _thread.held
    while len(held) >= _HELD_PIECES or sum(len(data) for *_, data in held) + stop - start > _HELD_BYTES:
        held.pop()
    held.insert(0, (file, start, fetch(start, needed, stop)))
    return memoryview(held[0][2])


def _read_page(file: object, fetch: Fetch, offset: int, buffer: memoryview) -> None:
    # A page that follows on from the last is larger, so that a long pickle takes few requests.
    before = [len(data) for holder, at, data in _thread.held if at + len(data) == offset and holder == file]
    start = offset if before else offset - offset % _PAGE_BYTES
    length = min(2 * before[0], REQUEST_BYTES) if before else _PAGE_BYTES
    needed = offset + len(buffer)
    buffer[:] = _hold(file, start, needed, max(needed, start + length), fetch)[
        offset - start : needed - start
    ]


def _neighbours(ranges: list[Range]) -> list[list[Range]]:
    groups: list[list[Range]] = []
    first = end = 0
    for offset, buffer in sorted(ranges, key=lambda wanted: wanted[0]):
        if not groups or offset > end + GAP_WORTH_A_REQUEST or offset + len(buffer) > first + REQUEST_BYTES:
            groups.append([])
            first = end = offset
        groups[-1].append((offset, buffer))
        end = max(end, offset + len(buffer))
    return groups


def _read_group(fetch: Fetch, group: list[Range]) -> None:
    start, stop = group[0][0], max(offset + len(buffer) for offset, buffer in group)
    data = memoryview(fetch(start, stop, stop))
    for offset, buffer in group:
        buffer[:] = data[offset - start : offset - start + len(buffer)]
