"""The checks of a source that cost next to nothing, and so always run when its values are used."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate

from reloom.compare.sweep import failures, summed_in
from reloom.model.source import Source
from reloom.storage.location import Location
from reloom.tensor.checks import Check, Duplicate, Summed
from reloom.tensor.lazy import Tensor
from reloom.tensor.read_ahead import extents
from reloom.tensor.tally import Tally
from reloom.workers.threads import Progress, Threads, Workers

SMALL_REPLICA_BYTES = 256 << 10
_SAMPLE_BYTES = 16 << 10


class Integrity:
    """Call `before`, read the values within `tally.in_use()`, and call `after`."""

    def __init__(
        self, source: Source, workers: Workers | None = None, progress: Progress | None = None
    ) -> None:
        self._source = source
        self._workers = workers or Threads(places=source.files)
        self._progress = progress or (lambda step, done, total: None)
        self._checksums = summed_in(source.thorough_checks)
        on_threads = isinstance(self._workers, Threads)
        self.tally = Tally(
            {c.region.file: c.region.kind for c in self._checksums if on_threads}, shortest_run=1
        )

    def before(self) -> None:
        replicas = [
            _affordable(check) for check in self._source.thorough_checks if isinstance(check, Duplicate)
        ]
        self._run([*self._source.checks, *replicas])

    def after(self, used: Iterable[Tensor]) -> None:
        """Verifies the checksums of the storages that `used` lie in. Bytes that the tally saw are not read again."""
        self.tally.close()
        self._source.require_unchanged()
        # A cluster's driver has read no headers, and should not.
        on_threads = isinstance(self._workers, Threads)
        self._run(self._of(used) if on_threads else self._checksums, self.tally)

    def _of(self, used: Iterable[Tensor]) -> list[Summed]:
        @cache
        def ranges() -> dict[object, tuple[list[int], list[int]]]:
            """For each file, it gives the starts of what is read, and how far the reads up to each one reach."""
            found: dict[object, list[tuple[int, int]]] = {}
            for tensor in used:
                for file, start, stop in extents(tensor):
                    found.setdefault(file, []).append((start, stop))
            return {
                file: ([start for start, _ in runs], list(accumulate((stop for _, stop in runs), max)))
                for file, runs in ((file, sorted(runs)) for file, runs in found.items())
            }

        def is_used(check: Summed) -> bool:
            file, _, start, stop = check.region
            if self.tally.has_seen(file, start, stop) or not isinstance(file, Location):
                return True
            starts, reaches = ranges().get((file.files, file.path), ([], []))
            count = bisect_left(starts, stop)
            return count > 0 and reaches[count - 1] > start

        return list(filter(is_used, self._checksums))

    def _run(self, checks: Sequence[Check], tally: Tally | None = None) -> None:
        for _, complaint in failures(checks, "Checking", self._workers, self._progress, tally):
            raise complaint


def _affordable(replica: Duplicate) -> Duplicate:
    """A small one is compared whole. Of a large one, the first rows, which tell a rank of another step or run."""
    if replica.nbytes <= SMALL_REPLICA_BYTES or replica.copy.shape != replica.original.shape:
        return replica
    rows = max(1, replica.copy.shape[0] * _SAMPLE_BYTES // replica.nbytes)
    return replace(
        replica, copy=replica.copy.narrow(0, 0, rows), original=replica.original.narrow(0, 0, rows)
    )
