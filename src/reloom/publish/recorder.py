"""Journals finished jobs in batches, while the workers go on."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from reloom.errors import StorageError
from reloom.publish.base import Draft
from reloom.publish.jobs import Job
from reloom.publish.journal import Done

_MOST_CACHED_BYTES = 128 << 20  # of the jobs that have ended


class Recorder:
    """Workers wait for `add` once the page cache has its share. So where their bytes leave the cache without a
    flush, the flush runs on a thread of its own."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._pending: list[tuple[Job, Done]] = []
        self._cached = 0
        self._has_let_go = False
        self._recorded_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._recording: Future[None] | None = None

    def add(self, job: Job, done: Done) -> None:
        self._pending.append((job, done))
        try:
            if self._draft.let_go(job):
                self._has_let_go = True
            elif self._draft.fills_the_cache:
                self._cached += job.size
        except OSError:  # Any of these jobs' bytes may be the lost ones, and no flush will say so again.
            self._pending.clear()
            raise
        is_due = time.monotonic() - self._recorded_at >= self._draft.journal_seconds
        if self._cached >= _MOST_CACHED_BYTES or (is_due and not self._has_let_go):
            self._record()
        elif is_due and not (self._recording and not self._recording.done()):
            self._recording = self._thread.submit(self._draft.record_jobs, *self._batch())

    def _batch(self) -> tuple[dict[int, Done], set[str]]:
        # They are taken first, since a flush that failed may claim to succeed the second time.
        pending, self._pending, self._cached = self._pending, [], 0
        if self._recording:
            self._recording.result()
        self._recorded_at = time.monotonic()
        return {job.number: done for job, done in pending}, {job.file for job, _ in pending}

    def _record(self) -> None:
        done, files = self._batch()
        if done:
            self._draft.record_jobs(done, files)
        self._recorded_at = time.monotonic()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._thread, suppress(*((StorageError, OSError) if failure else ())):
            self._record()
