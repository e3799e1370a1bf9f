"""Lets a live model's ranks run a conversion's jobs. In each round, a rank gets some jobs and the bytes they read."""

import io
import pickle
from bisect import bisect_right
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import distributed

from reloom.live.placeholders import READER, Held, Reader, as_bytes, sending_device, views_in
from reloom.live.world import World
from reloom.storage.threads import Item, Result
from reloom.tensor.lazy import Tensor

_JOBS_IN_A_ROUND = 2  # on each rank; a job reads about 32 MB

Extent = tuple[Held, int, int]


@dataclass(frozen=True)
class _Order:
    """One rank's part in a round."""

    jobs: Sequence[Callable[[], Any]]
    wanted: Sequence[Extent]  # sorted by owner
    owed: Sequence[Sequence[Extent]]  # to each rank


@dataclass(frozen=True)
class Crew:
    world: World
    values: Mapping[Hashable, torch.Tensor]

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Rank 0 enters this, while the others `follow`. Within the block, it can read any parameter."""
        try:
            with _reading(self._fetch):
                yield
        finally:
            self._dealt([None] * self.world.size)

    def follow(self) -> None:
        while order := self._dealt(None):
            self._carry_out(order)

    def run(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[tuple[Item, Result]]:
        size = self.world.size
        for first in range(0, len(items), size * _JOBS_IN_A_ROUND):
            batch = items[first : first + size * _JOBS_IN_A_ROUND]
            shares = [batch[rank::size] for rank in range(size)]
            jobs = [[partial(work, item) for item in share] for share in shares]
            _, outcomes = self._lead(jobs, list(map(_extents_in, jobs)))
            for share, outcome in zip(shares, outcomes, strict=True):
                if isinstance(outcome, Exception):
                    raise outcome
                yield from zip(share, outcome, strict=True)

    def _fetch(self, held: Held, ranges: Iterable[tuple[int, memoryview]]) -> None:
        listed = list(ranges)
        wanted = _merged((held, start, start + len(buffer)) for start, buffer in listed)
        read, _ = self._lead([[]] * self.world.size, [wanted, *[[]] * (self.world.size - 1)])
        read(held, listed)

    def _lead(
        self, jobs: Sequence[Sequence[Callable[[], Any]]], wanted: Sequence[Sequence[Extent]]
    ) -> tuple[Reader, list[Any]]:
        owed: list[list[list[Extent]]] = [[[] for _ in jobs] for _ in jobs]
        for rank, extents in enumerate(wanted):
            for extent in extents:
                owed[extent[0].owner][rank].append(extent)
        order = self._dealt([_Order(*parts) for parts in zip(jobs, wanted, owed, strict=True)])
        assert order
        return self._carry_out(order)

    def _dealt(self, orders: list[_Order | None] | None) -> _Order | None:
        own: list[Any] = orders[:1] if orders else [None]
        if self.world.size > 1:
            distributed.scatter_object_list(own, orders, src=0)
        order: _Order | None = own[0]
        return order

    def _carry_out(self, order: _Order) -> tuple[Reader, list[Any]]:
        """Gives what reads the bytes that came, and each rank's results or its failure."""
        read = _Received(order.wanted, self._exchanged(order)).read
        outcome: object
        try:
            with _reading(read):
                outcome = [job() for job in order.jobs]
        except Exception as failure:
            outcome = failure
        return read, self.world.from_every_rank(outcome)

    def _exchanged(self, order: _Order) -> memoryview:
        device = sending_device(self.values, self.world)
        pieces = [
            as_bytes(self.values[held.key])[start:stop].to(device)
            for to in order.owed
            for held, start, stop in to
        ]
        received = sent = torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *pieces])
        if self.world.size > 1:
            coming = [0] * self.world.size
            for held, start, stop in order.wanted:
                coming[held.owner] += stop - start
            going = [sum(stop - start for _, start, stop in to) for to in order.owed]
            received = sent.new_empty(sum(coming))
            distributed.all_to_all_single(received, sent, coming, going)
        return received.cpu().numpy().data


class _Received:
    def __init__(self, extents: Sequence[Extent], content: memoryview) -> None:
        self._runs: dict[Held, list[tuple[int, memoryview]]] = {}
        for held, start, stop in extents:
            self._runs.setdefault(held, []).append((start, content[: stop - start]))
            content = content[stop - start :]

    def read(self, held: Held, ranges: Iterable[tuple[int, memoryview]]) -> None:
        runs = self._runs[held]
        for offset, buffer in ranges:
            start, run = runs[bisect_right(runs, offset, key=lambda run: run[0]) - 1]
            assert start <= offset, f"a job reads bytes of {held.name} that it did not ask for"
            buffer[:] = run[offset - start : offset - start + len(buffer)]


@contextmanager
def _reading(read: Reader) -> Iterator[None]:
    token = READER.set(read)
    try:
        yield
    finally:
        READER.reset(token)


def _extents_in(jobs: object) -> list[Extent]:
    """Pickling is the one walk that every job and check supports, and on it a job gives only its own rows."""
    tensors: list[Tensor] = []

    class Finder(pickle.Pickler):
        def persistent_id(self, thing: object) -> int | None:
            if not isinstance(thing, Tensor):
                return None
            tensors.append(thing)
            return len(tensors)

    Finder(io.BytesIO()).dump(jobs)
    return _merged(
        (held, view.offset, view.offset + view.span) for tensor in tensors for held, view in views_in(tensor)
    )


def _merged(extents: Iterable[Extent]) -> list[Extent]:
    merged: list[Extent] = []
    for held, start, stop in sorted(
        extents, key=lambda extent: (extent[0].owner, repr(extent[0].key), extent[1])
    ):
        if merged and merged[-1][0] == held and start <= merged[-1][2]:
            merged[-1] = held, merged[-1][1], max(stop, merged[-1][2])
        else:
            merged.append((held, start, stop))
    return merged
