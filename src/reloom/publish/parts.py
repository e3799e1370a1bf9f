"""Cuts output files into jobs of one size. Cloudflare's R2 takes no other parts, and every S3 server takes these."""

from collections.abc import Sequence
from dataclasses import replace

from reloom.publish.jobs import Fill, Job, Piece, Span
from reloom.tensor.output import OutputFile, Part, Payload, Trailer

# A job that holds the end of one tensor and the start of the next would make each job wait for the one before.
# After this many, a job reads that start again and sums it by itself.
_LONGEST_CHAIN = 3


def plan_equal_jobs(files: Sequence[OutputFile], job_bytes: int) -> list[Job]:
    jobs: list[Job] = []
    numbers: dict[Payload, int] = {}
    spans: dict[int, list[tuple[Job, Span]]] = {}  # by payload
    for file in files:
        jobs.append(Job(len(jobs), file.name, 0))
        for part in file.parts:
            start = 0
            while True:
                job = jobs[-1]
                if job.size == job_bytes and len(part):
                    jobs.append(job := Job(len(jobs), file.name, job.offset + job.size, job.part + 1))
                stop = min(len(part), start + job_bytes - job.size)
                piece = _piece(part, start, stop, numbers)
                job.add(piece)
                if isinstance(piece, Span):
                    spans.setdefault(piece.payload, []).append((job, piece))
                if (start := stop) == len(part):
                    break
    for job in jobs:
        _link(job, jobs, spans, job_bytes)
    return jobs


def _piece(part: Part, start: int, stop: int, numbers: dict[Payload, int]) -> Piece:
    if isinstance(part, Payload):
        number, width = numbers.setdefault(part, len(numbers)), part.tensor.dtype.itemsize
        span = Span(number, part.tensor, start // width, -(-stop // width), part.checksum)
        return replace(span, trim=(start % width, -stop % width))
    if isinstance(part, Trailer):
        kinds = [(numbers[payload], payload.checksum or "crc32") for payload in part.payloads]
        return Fill(stop - start, kinds, part.render, start)
    return part[start:stop]


def _link(job: Job, jobs: list[Job], spans: dict[int, list[tuple[Job, Span]]], job_bytes: int) -> None:
    """Settles where the job gets the checksums that it stores from."""
    payloads = {payload for piece in job.pieces if isinstance(piece, Fill) for payload, _ in piece.payloads}
    held: dict[int, list[Span]] = {}
    for payload in payloads:
        for holder, span in spans[payload]:
            if holder is not job:
                held.setdefault(holder.number, []).append(span)
    room = job_bytes
    for number, wanted in sorted(held.items()):
        size = sum(map(len, wanted))
        are_starts = all(spans[span.payload][0][1] is span for span in wanted)
        if jobs[number].wave >= _LONGEST_CHAIN and are_starts and size <= room:
            job.summed_again += wanted
            room -= size
        else:
            job.needs.add(number)
    job.wave = max((jobs[number].wave + 1 for number in job.needs), default=0)
