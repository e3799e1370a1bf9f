"""Cuts output files into jobs: byte ranges that any thread or machine can produce by itself."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from math import prod
from typing import Protocol, TypeAlias

from reloom.storage.coalescing import sharing
from reloom.storage.local import keeping_files_open
from reloom.storage.location import ByteSource
from reloom.storage.shared_reads import Need, SharedReads
from reloom.tensor.boxes import cover
from reloom.tensor.checksums import ChecksumKind, checksum, join_checksums
from reloom.tensor.dtypes import BYTE, raw
from reloom.tensor.lazy import BLOCK_BYTES, Tensor
from reloom.tensor.output import OutputFile, Payload, Trailer
from reloom.tensor.read_ahead import needs, reading
from reloom.tensor.stored import Stored, dense_parts, stored
from reloom.tensor.tally import Tally, is_tallied

JOB_BYTES = 32 << 20
MIN_JOB_BYTES = 5 << 20  # of work, but for a file's last
_FILES_IN_TURN = 16  # as many as there can be threads, unless the user asks for more
_SHORTEST_COPY = 1 << 20  # that is worth a request of its own to a file server

# For each payload's number, the checksum and length of each of its spans, in order.
Sums: TypeAlias = dict[int, list[tuple[int, int]]]
# Stores so many bytes from an offset of a file, after those so far, and says how many of them it did.
Copier: TypeAlias = Callable[[ByteSource, int, int], int]


class Blocks(Protocol):
    def __call__(self, copy: Copier | None = None) -> Iterator[bytes | memoryview]:
        """Gives a job's bytes, from the start at each call, but for those that `copy` takes."""


Writer: TypeAlias = Callable[[Blocks], str]  # stores them and gives the storage's receipt; picklable


@dataclass(frozen=True, slots=True)
class Span:
    """Elements `start` to `stop` of a payload."""

    payload: int
    tensor: Tensor
    start: int
    stop: int
    checksum: ChecksumKind | None
    trim: tuple[int, int] = (0, 0)  # bytes of the first and last element that belong to other jobs

    def __len__(self) -> int:
        return (self.stop - self.start) * self.tensor.dtype.itemsize - sum(self.trim)

    @property
    def work(self) -> int:
        """Gives the bytes that take about as long to copy. Scales are few, but take a pass over their weights."""
        share = self.tensor.summarised_bytes // 2 * (self.stop - self.start) // (self.tensor.size or 1)
        return max(len(self), share)

    def __reduce__(self) -> tuple[type["Span"], tuple[object, ...]]:
        """A span is pickled with only its own rows: a stack of experts has tens of thousands of tiles."""
        tensor, start, stop = self.tensor, self.start, self.stop
        for axis in range(len(tensor.shape) if stop > start else 0):
            row = prod(tensor.shape[axis + 1 :])
            first, last = start // row, -(-stop // row)
            tensor, start, stop = tensor.narrow(axis, first, last), start - first * row, stop - first * row
            if last - first > 1:
                break
        return Span, (self.payload, tensor, start, stop, self.checksum, self.trim)


@dataclass(frozen=True, slots=True)
class Fill:
    """A trailer, which names its payloads by number so that a job carries no other job's tensors."""

    size: int
    payloads: Sequence[tuple[int, ChecksumKind]]
    render: Callable[[Sequence[int]], bytes]
    start: int = 0  # within the trailer

    def __len__(self) -> int:
        return self.size


Piece: TypeAlias = bytes | Span | Fill


@dataclass
class Job:
    number: int
    file: str
    offset: int
    part: int = 1  # its place in the file
    size: int = 0
    work: int = 0  # the size, or more if it holds scales
    pieces: list[Piece] = field(default_factory=list)
    needs: set[int] = field(default_factory=set)  # the jobs whose checksums it stores
    wave: int = 0  # above that of every job it needs
    # It sums these starts of payloads itself, so as not to wait for their jobs.
    summed_again: list[Span] = field(default_factory=list)

    def add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.size += len(piece)
        self.work += piece.work if isinstance(piece, Span) else len(piece)

    def blocks(self, sums: Sums, copy: Copier | None = None) -> Generator[bytes | memoryview]:
        """Gives the job's bytes; each block is valid until the next. `sums` holds those of the jobs that it
        needs, from `sums_for`, and gains its own."""
        with keeping_files_open():
            for span in self.summed_again:
                start: Sums = {}
                with reading(partial(windows_of, [span])):
                    deque(_span_blocks(span, start), maxlen=0)
                sums[span.payload] = start[span.payload] + sums.get(span.payload, [])
            for stretch in _stretches(self.pieces):
                with reading(partial(windows_of, stretch)):
                    for piece in stretch:
                        yield from _piece_blocks(piece, sums, copy)

    def tensors(self) -> Iterator[Tensor]:
        return (piece.tensor for piece in (*self.summed_again, *self.pieces) if isinstance(piece, Span))

    def sums_for(self, finished: Mapping[int, Sums]) -> Sums:
        """Gives what `blocks` needs, from the `own_sums` of finished jobs."""
        sums: Sums = {}
        for number in sorted(self.needs):
            for payload, spans in finished[number].items():
                sums.setdefault(payload, []).extend(spans)
        return sums

    def own_sums(self, sums: Sums) -> Sums:
        """Gives the part of `sums` that `blocks` added."""
        return {p.payload: sums[p.payload][-1:] for p in self.pieces if isinstance(p, Span) and p.checksum}


@dataclass(frozen=True)
class Task:
    """All that a thread or another machine needs to do a job."""

    job: Job
    sums: Sums  # from `sums_for`
    write: Writer
    tally: Tally | None = None  # notes the checksums of what is read from the source
    shared: SharedReads | None = None  # with the other jobs of its group

    def run(self) -> tuple[str, Sums]:
        sums: Sums = {}

        def blocks(copy: Copier | None = None) -> Iterator[bytes | memoryview]:
            attempts.close()
            sums.clear()
            sums.update({payload: list(spans) for payload, spans in self.sums.items()})
            return attempts.enter_context(closing(self.job.blocks(sums, copy)))

        # The attempts are closed here, as they hold this thread's files and buffers.
        with (
            self.tally.in_use() if self.tally else nullcontext(),
            sharing(self.shared, self.job.number) if self.shared else nullcontext(),
            ExitStack() as attempts,
        ):
            return self.write(blocks), self.job.own_sums(sums)


def needs_of(jobs: Sequence[Job]) -> dict[int, list[Need]]:
    return {job.number: [need for part in windows_of(job.pieces) for need in needs(part)] for job in jobs}


def _stretches(pieces: Sequence[Piece]) -> Iterator[Sequence[Piece]]:
    """Reads are planned a little way ahead only, or what is fetched early would be dropped unused."""
    start = size = 0
    for index, piece in enumerate(pieces):
        if size and size + len(piece) > JOB_BYTES // 2:  # a cast may read twice what it writes
            yield pieces[start:index]
            start, size = index, 0
        size += len(piece)
    yield pieces[start:]


def windows_of(pieces: Sequence[Piece]) -> Iterator[Tensor]:
    for span in pieces:
        if isinstance(span, Span) and len(span):
            for box in cover(span.tensor.shape, span.start, span.stop, span.tensor.size):
                yield span.tensor.window(*box)


def _piece_blocks(piece: Piece, sums: Sums, copy: Copier | None) -> Iterable[bytes | memoryview]:
    if isinstance(piece, Span):
        if copy and (parts := _untouched(piece)):
            return _left_over(parts, copy)
        return _span_blocks(piece, sums)
    if isinstance(piece, Fill):
        whole = piece.render([_joined(kind, sums[payload]) for payload, kind in piece.payloads])
        return [whole[piece.start : piece.start + piece.size]]
    return [piece]


def _untouched(span: Span) -> list[Stored]:
    """Gives the stored ranges that are the span, if nothing needs to see their bytes."""
    if span.checksum or any(span.trim) or len(span) < _SHORTEST_COPY:
        return []
    found = list(map(dense_parts, windows_of([span])))
    parts = [part for some in found for part in some]
    is_worthwhile = all(found) and len(span) >= len(parts) * _SHORTEST_COPY
    return parts if is_worthwhile and not any(is_tallied(part.source) for part in parts) else []


def _left_over(parts: Sequence[Stored], copy: Copier) -> Iterator[memoryview]:
    for part in parts:
        done = copy(part.source, part.offset, part.nbytes)
        yield from map(raw, stored(part.source, part.offset + done, (part.nbytes - done,), BYTE).blocks())


def _span_blocks(span: Span, sums: Sums) -> Iterator[memoryview]:
    total, skipped, left = 0, span.trim[0], len(span)
    for block in span.tensor.blocks(span.start, span.stop):
        data = raw(block)[skipped : skipped + left]
        skipped, left = 0, left - len(data)
        for start in range(0, len(data), BLOCK_BYTES):  # summed and written while still in cache
            piece = data[start : start + BLOCK_BYTES]
            total = checksum(span.checksum, piece, total) if span.checksum else 0
            yield piece
    if span.checksum:
        sums.setdefault(span.payload, []).append((total, len(span)))


def _joined(kind: ChecksumKind, spans: list[tuple[int, int]]) -> int:
    total = 0
    for value, length in spans:
        total = join_checksums(kind, total, value, length)
    return total


def plan_jobs(files: Sequence[OutputFile], job_bytes: int = JOB_BYTES) -> list[Job]:
    planner = _Planner(job_bytes)
    for file in files:
        planner.add_file(file)
    return planner.jobs


def in_waves(jobs: Sequence[Job]) -> list[list[Job]]:
    """Gives groups to run one after another. Within one, files take turns, since a file takes one write at a time."""
    files = {file: index for index, file in enumerate(dict.fromkeys(job.file for job in jobs))}
    ordered = sorted(jobs, key=lambda job: (files[job.file] // _FILES_IN_TURN, job.offset))
    return [[job for job in ordered if job.wave == wave] for wave in sorted({job.wave for job in jobs})]


class _Planner:
    def __init__(self, job_bytes: int) -> None:
        self.job_bytes = job_bytes
        self.min_bytes = min(MIN_JOB_BYTES, job_bytes // 4)
        self.jobs: list[Job] = []
        self.payloads: dict[Payload, tuple[int, set[int]]] = {}  # its number, and the jobs that hold it

    def add_file(self, file: OutputFile) -> None:
        self.jobs.append(Job(len(self.jobs), file.name, 0))
        for index, part in enumerate(file.parts, 1):
            if isinstance(part, Payload):
                self.add_payload(part)
            elif isinstance(part, Trailer):
                self.add_trailer(part, is_last=index == len(file.parts))
            else:
                self.jobs[-1].add(part)

    def cut(self) -> None:
        job = self.jobs[-1]
        if job.work >= self.min_bytes:
            self.jobs.append(Job(len(self.jobs), job.file, job.offset + job.size, job.part + 1))

    def add_payload(self, payload: Payload) -> None:
        tensor, (number, holders) = payload.tensor, (len(self.payloads), set[int]())
        self.payloads[payload] = number, holders
        count = max(1, -(-tensor.nbytes // self.job_bytes))
        if tensor.summarised_bytes and tensor.shape:
            count = max(count, min(tensor.summarised_bytes // 2 // self.job_bytes, tensor.shape[0] // 4))
        row = tensor.size // tensor.shape[0] if count > 1 and tensor.shape[0] >= 4 * count else 1
        for start, stop in pairwise(tensor.size // row * index // count * row for index in range(count + 1)):
            span = Span(number, tensor, start, stop, payload.checksum)
            if count > 1 or self.jobs[-1].work + span.work > self.job_bytes:
                self.cut()
            self.jobs[-1].add(span)
            holders.add(self.jobs[-1].number)

    def add_trailer(self, trailer: Trailer, is_last: bool) -> None:
        holders = {job for payload in trailer.payloads for job in self.payloads[payload][1]}
        if is_last and len(holders) > 1:
            self.cut()  # so that no data waits for all the rest of the file
        job = self.jobs[-1]
        job.needs |= holders - {job.number}
        job.wave = max((self.jobs[needed].wave + 1 for needed in job.needs), default=0)
        kinds = [(self.payloads[payload][0], payload.checksum or "crc32") for payload in trailer.payloads]
        job.add(Fill(trailer.size, kinds, trailer.render))
