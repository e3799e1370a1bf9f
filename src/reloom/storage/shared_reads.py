"""Bytes of remote files that several jobs need, fetched once and held until the last of those jobs ends."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

MOST_SHARED_BYTES = 512 << 20
_REQUEST_BYTES = 8 << 20


class Need(NamedTuple):
    file: object
    start: int
    stop: int
    wanted: int  # A column cut wants only some of the bytes between.


@dataclass
class _Piece:
    start: int
    stop: int
    users: set[int]
    data: bytes | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class SharedReads:
    """`foresee` gives the needs of each user, by its number. It is called only if a remote file is read."""

    def __init__(self, foresee: Callable[[], Mapping[int, Iterable[Need]]]) -> None:
        self._foresee = foresee
        self._lock = threading.Lock()
        self._pieces: dict[object, list[_Piece]] | None = None
        self._ended: set[int] = set()

    def __reduce__(self) -> tuple[type["SharedReads"], tuple[object]]:
        return SharedReads, (self._foresee,)

    def plan(self) -> None:
        with self._lock:
            if self._pieces is None:
                self._pieces = _pieces_for(self._foresee())

    def holds(self, file: object, start: int, stop: int) -> bool:
        while start < stop and (piece := self._piece(file, start)):
            start = piece.stop
        return start >= stop

    def read(self, file: object, offset: int, fetch: Callable[[int, int, int], bytes]) -> memoryview | None:
        """Gives what is shared of `file` from `offset` on. Others that want it meanwhile wait for the request."""
        if not (piece := self._piece(file, offset)) or piece.users <= self._ended:
            return None
        with piece.lock:
            data = piece.data = piece.data or fetch(piece.start, piece.stop, piece.stop)
        return memoryview(data)[offset - piece.start :]

    def end(self, user: int) -> None:
        self._ended.add(user)
        for pieces in (self._pieces or {}).values():
            for piece in pieces:
                if piece.users <= self._ended:
                    piece.data = None

    def _piece(self, file: object, offset: int) -> _Piece | None:
        pieces = (self._pieces or {}).get(file, [])
        index = bisect_right(pieces, offset, key=lambda piece: piece.start) - 1
        return pieces[index] if index >= 0 and offset < pieces[index].stop else None


def _pieces_for(needs: Mapping[int, Iterable[Need]]) -> dict[object, list[_Piece]]:
    runs: dict[object, list[list[tuple[Need, int]]]] = {}  # The needs in a run overlap.
    ends: dict[object, int] = {}
    listed = ((need, user) for user, own in needs.items() for need in own)
    for need, user in sorted(listed, key=lambda each: each[0].start):
        if need.start >= ends.get(need.file, 0):
            runs.setdefault(need.file, []).append([])
        runs[need.file][-1].append((need, user))
        ends[need.file] = max(need.stop, ends.get(need.file, 0))
    pieces: dict[object, list[_Piece]] = {}
    room = MOST_SHARED_BYTES
    for file, run in ((file, run) for file, some in runs.items() for run in some):
        start, stop = run[0][0].start, max(need.stop for need, _ in run)
        is_wanted = 4 * sum(need.wanted for need, _ in run) >= stop - start
        if is_wanted and len({user for _, user in run}) > 1 and stop - start <= room:
            room -= stop - start
            for at in range(start, stop, _REQUEST_BYTES):
                end = min(at + _REQUEST_BYTES, stop)
                users = {user for need, user in run if need.start < end and at < need.stop}
                pieces.setdefault(file, []).append(_Piece(at, end, users))
    return pieces
