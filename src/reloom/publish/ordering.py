"""Brings together the jobs that read the same stored bytes, so that one read from the storage serves them all."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from reloom.publish.jobs import Job, Span, windows_of
from reloom.tensor.lazy import Tensor

_MOST_IN_A_GROUP = 16  # It shares about as many bytes as its jobs write.
_LEAST_SHARE = 64  # Two jobs belong together if they share this part of one.
_CELL = 32 << 20
_LAG = 4  # By the time so many more jobs have started, one has usually ended.


class _Read(NamedTuple):
    job: int
    holder: Hashable
    start: int
    stop: int
    nbytes: int


def in_groups(jobs: Sequence[Job]) -> list[list[Job]]:
    """Keeps the order, but for two things. A job is joined by later ones that read what it reads, as each rank's
    column cut does. One that holds scales follows those that hold their codes, which find the scales on the way."""
    if len(jobs) < 2:
        return [[job] for job in jobs]
    reads = [list(_reads_of(index, job)) for index, job in enumerate(jobs)]
    summaries = {index for index, job in enumerate(jobs) if job.work > job.size}
    cells: dict[tuple[Hashable, int], list[_Read]] = {}
    for read in (read for index, own in enumerate(reads) if index not in summaries for read in own):
        for cell in _cells(read):
            cells.setdefault(cell, []).append(read)

    def sharing_with(index: int) -> Counter[int]:
        shared = Counter[int]()
        for own in reads[index]:
            for other in {other for cell in _cells(own) for other in cells.get(cell, ())}:
                if (overlap := min(own.stop, other.stop) - max(own.start, other.start)) > 0:
                    shared[other.job] += own.nbytes * overlap // (own.stop - own.start)
        return shared

    groups: list[list[int]] = []
    places: dict[int, int] = {}  # A job's is that of its group.
    for index, job in enumerate(jobs):
        if index not in places and index not in summaries:
            shared, group, files = sharing_with(index), [index], set()
            for other in sorted(shared, key=lambda other: (-shared[other], other)):
                is_free = other != index and other not in places and len(group) < _MOST_IN_A_GROUP
                # Another file's second best belongs with the next job of this one.
                if is_free and shared[other] * _LEAST_SHARE >= job.size and jobs[other].file not in files:
                    group.append(other)
                    files |= {jobs[other].file} - {job.file}
            places |= dict.fromkeys(group, len(groups))
            groups.append(sorted(group))
    late = [
        (max((places[other] + _LAG for other in sharing_with(index)), default=0), [index])
        for index in sorted(summaries)
    ]
    ordered = sorted([*enumerate(groups), *late], key=lambda placed: placed[0])
    return [[jobs[index] for index in group] for _, group in ordered]


def _cells(read: _Read) -> list[tuple[Hashable, int]]:
    return [(read.holder, cell) for cell in range(read.start // _CELL, (read.stop - 1) // _CELL + 1)]


def _reads_of(index: int, job: Job) -> Iterator[_Read]:
    spans = [piece for piece in job.pieces if isinstance(piece, Span)]
    tensors: list[Tensor] = list(windows_of([span for span in spans if span.work > len(span)] or spans))
    while tensors:
        if not (place := (tensor := tensors.pop()).stored_range()):
            tensors += tensor.inputs()
        elif tensor.nbytes * _LEAST_SHARE**2 >= job.size:
            yield _Read(index, *place, tensor.nbytes)
