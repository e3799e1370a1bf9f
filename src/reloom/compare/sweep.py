"""One pass over many checks, on threads and in constant memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeGuard

from reloom.errors import ReloomError, StorageError
from reloom.storage.local import keeping_files_open
from reloom.tensor.boxes import cover
from reloom.tensor.checks import Check, Duplicate, Summed, in_stored_order
from reloom.tensor.lazy import Tensor
from reloom.tensor.read_ahead import reading, tensors_in
from reloom.tensor.tally import Tally
from reloom.workers.source_order import in_stages
from reloom.workers.threads import Demand, Progress, Threads, Workers, spread

TASK_BYTES = 24 << 20  # of a transposed matrix, a thread holds all of this at once


def in_pieces(whole: Duplicate) -> list[Duplicate]:
    """Checks that together are `whole` and that several threads can share."""
    if whole.nbytes <= TASK_BYTES or whole.copy.shape != whole.original.shape:
        return [whole]
    pieces = windows(*in_stored_order(whole.copy, whole.original))
    return [replace(whole, copy=copy, original=original) for copy, original in pieces]


def windows(left: Tensor, right: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Gives two tensors of one shape, cut alike in row-major order."""
    most = TASK_BYTES // max(left.dtype.itemsize, right.dtype.itemsize)
    # A band of quantised blocks that two windows share would be computed for each.
    block = max(side.block_bytes // side.dtype.itemsize for side in (left, right))
    boxes = cover(left.shape, 0, left.size, most - most % block or most)
    return [(left.window(*box), right.window(*box)) for box in boxes]


def failures(
    checks: Sequence[Check],
    step: str,
    workers: Workers,
    progress: Progress,
    seen: Tally | None = None,
    scratch: str | None = None,
) -> Iterator[tuple[int, ReloomError]]:
    """Gives the index and complaint of each check that fails, as it is found. `seen` knows bytes read before."""
    tasks = [
        (index, piece)
        for index, check in enumerate(checks)
        for piece in (in_pieces(check) if isinstance(check, Duplicate) else [check])
    ]
    # Checksums come last, and read only the bytes that the other checks have not.
    tally = seen or Tally(
        {c.region.file: c.region.kind for c in summed_in(checks) if isinstance(workers, Threads)}
    )
    done, total = 0, sum(check.nbytes for check in checks)
    for sums in (False, True):
        chosen = [task for task in tasks if _is_summed(task[1]) == sums]
        for stage in in_stages(chosen, lambda task: tensors_in(task[1]), workers, scratch=scratch):
            for batch, found in spread(partial(_run, tally), _batches(stage), workers, _demand):
                done += sum(check.nbytes for _, check in batch)
                progress(step, done, total)
                yield from found
        tally.close()


def summed_in(checks: Iterable[Check]) -> list[Summed]:
    return list(filter(_is_summed, checks))


def _is_summed(check: Check) -> TypeGuard[Summed]:
    return getattr(check, "region", None) is not None


def _batches(tasks: Sequence[tuple[int, Check]]) -> list[list[tuple[int, Check]]]:
    """Small checks share a task, and so its open files."""
    batches: list[list[tuple[int, Check]]] = []
    room = 0
    for task in tasks:
        if room <= 0:
            batches.append([])
            room = TASK_BYTES
        batches[-1].append(task)
        room -= task[1].nbytes
    return batches


def _demand(batch: list[tuple[int, Check]]) -> Demand:
    tensors = (tensor for _, check in batch for tensor in tensors_in(check))
    return Demand.of(sum(check.nbytes for _, check in batch), tensors)


def _run(tally: Tally, batch: list[tuple[int, Check]]) -> list[tuple[int, ReloomError]]:
    found = []
    with keeping_files_open(), reading(lambda: [check for _, check in batch if not _is_summed(check)]):
        for index, check in batch:
            try:
                with tally.in_use():
                    check.run()
            except StorageError:
                raise
            except ReloomError as complaint:
                found.append((index, complaint.with_traceback(None)))  # its frames hold buffers
    return found
