"""Orders work by the compressed arrays that it reads, so that each is unpacked once and soon released."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from reloom.errors import ReloomError
from reloom.storage.threads import Item
from reloom.tensor.compressed import Compressed, compressed_in
from reloom.tensor.lazy import Tensor
from reloom.workers.threads import Threads, Workers

STAGE_BYTES = 256 << 20  # Smaller arrays share a stage, so that the threads seldom wait for each other.


def in_stages(
    items: Sequence[Item],
    tensors_of: Callable[[Item], Iterable[Tensor]],
    workers: Workers,
    *,
    needs: Callable[[Item], Iterable[Item]] = lambda item: (),
    scratch: str | None = None,
) -> Iterator[Sequence[Item]]:
    """Gives lists to finish one after another. No item is in an earlier one than the items that it `needs`.

    Those must come before it in `items`. The arrays are unpacked in the folder `scratch`, or in the system's own.
    """
    reads = [compressed_in(tensors_of(item)) for item in items]
    if not any(reads):
        yield items
        return
    if not isinstance(workers, Threads):
        raise ReloomError(
            "The source's chunks are compressed and span many tensors, so each of Ray's workers would unpack all of "
            "them. Leave out --ray.",
            code="usage",
        )
    leading = [max(arrays, key=lambda array: array.nbytes, default=None) for arrays in reads]
    own_stage = _stages_of(dict.fromkeys(filter(None, leading)))
    stages: dict[int, int] = {}
    for item, array in zip(items, leading, strict=True):
        earlier = (stages.get(id(other), 0) for other in needs(item))
        stages[id(item)] = max([own_stage[array] if array else 0, *earlier])
    last_use: dict[Compressed, int] = {}
    for item, arrays in zip(items, reads, strict=True):
        last_use |= {array: max(stages[id(item)], last_use.get(array, 0)) for array in arrays}
    unpackers = {array.unpacker for array in last_use}
    try:
        for stage in sorted(set(stages.values())):
            for unpacker in unpackers:
                unpacker.start_file(scratch)
            yield [item for item in items if stages[id(item)] == stage]
            for array in (array for array, last in last_use.items() if last == stage):
                array.release()
    finally:
        for unpacker in unpackers:
            unpacker.start_file(None)


def _stages_of(arrays: Iterable[Compressed]) -> dict[Compressed, int]:
    stages, stage, size = {}, 0, 0
    for array in arrays:
        if size and size + array.nbytes > STAGE_BYTES:
            stage, size = stage + 1, 0
        stages[array], size = stage, size + array.nbytes
    return stages
