"""Takes a plan to a published output, so that a crash at any point loses nothing and shows nothing partial."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from reloom.errors import ReloomError, StorageError, some
from reloom.pipeline.compare.sweep import failures
from reloom.pipeline.destination import require_replaceable
from reloom.pipeline.executor import Progress, Workers, spread
from reloom.pipeline.identity import differing, identify, require_same, stamps
from reloom.pipeline.planning import Plan
from reloom.pipeline.report import REPORT_FILE
from reloom.publish.base import Draft
from reloom.publish.jobs import Job, Task, in_waves
from reloom.publish.journal import Done, Journal
from reloom.storage.location import Location
from reloom.storage.urls import without_credentials


@dataclass(kw_only=True)
class Publication:
    plan: Plan
    draft: Draft
    source_files: Mapping[Location, bool]  # from `noting_files`
    options: Mapping[str, object]  # all that decide the output
    check: bool
    overwrite: bool
    resume: bool
    workers: Workers
    progress: Progress

    def run(self) -> None:
        draft = self.draft
        jobs = draft.cut(self.plan.files)
        identity = identify(stamps(self.source_files), self.options, jobs)
        with self._refusing(), draft.claimed():
            replacing = self._admit(identity)
            with self._keeping_work():
                if not draft.is_published():
                    self._build(jobs, identity, replacing)
                    draft.publish(replacing)
                draft.discard()

    def _admit(self, identity: dict[str, Any]) -> bool:
        """Settles what becomes of earlier work. Returns whether an older output is to be replaced."""
        draft = self.draft
        if self.resume and draft.journal.identity:
            require_same(draft.journal.identity, identity, draft.destination)
        elif draft.journal.jobs and not self.overwrite:
            raise ReloomError(
                f"A conversion to {draft.destination} was interrupted. "
                "Add --resume to finish it, or --overwrite to start again."
            )
        else:
            draft.discard()
        if draft.has_taken_over() or not draft.is_occupied():
            return False
        require_replaceable(draft.destination, self.overwrite)
        return True

    def _build(self, jobs: Sequence[Job], identity: dict[str, Any], replacing: bool) -> None:
        draft, files = self.draft, self.plan.files
        for _, complaint in failures(self.plan.source.ledger.checks, "Checking", self.workers, self.progress):
            raise complaint
        last = [REPORT_FILE, *(file.name for file in files if file.makes_loadable)]
        sizes = {file.name: file.size for file in files}
        if not draft.journal.identity:
            journal = Journal(identity, files=[*(name for name in sizes if name not in last), *last])
            draft.begin(journal, replacing=replacing, checking=self.check)
        draft.prepare(sizes, jobs, last)
        self._written = sum(job.size for job in jobs if job.number in draft.journal.jobs)
        self._write([job for job in jobs if job.file not in last], identity["bytes"])
        now = stamps(file for file, read_later in self.source_files.items() if read_later)
        if changed := differing({name: identity["source"][name] for name in now}, now):
            raise ReloomError(f"The source changed while it was being converted: {some(changed, 3)}.")
        for name in last:
            draft.prepare_last(name, sizes[name])
            self._write([job for job in jobs if job.file == name], identity["bytes"])
        folder = draft.assemble()
        if self.check:
            from reloom.pipeline.readback import check_output

            check_output(self.plan, folder, self.workers, self.progress)

    def _write(self, jobs: Sequence[Job], total: int) -> None:
        draft, on_cluster = self.draft, not isinstance(self.workers, int)
        for wave in in_waves([job for job in jobs if job.number not in draft.journal.jobs]):
            sums = {number: done.sums for number, done in draft.journal.jobs.items()}
            tasks = [Task(job, job.sums_for(sums), draft.writer(job, on_cluster)) for job in wave]
            with _Recorder(draft) as recorder, closing(spread(Task.run, tasks, self.workers)) as results:
                for task, result in results:
                    recorder.add(task.job, Done(*result))
                    self._written += task.job.size
                    self.progress("Writing", self._written, total)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = without_credentials(str(error.strerror or error)).rstrip(".")
            raise StorageError(f"{self.draft.destination} cannot be written: {reason}.") from None

    @contextmanager
    def _keeping_work(self) -> Iterator[None]:
        """Finished jobs outlive any failure but a refusal of the checkpoint, which would only come again."""
        draft = self.draft
        try:
            with self._refusing():
                yield
        except BaseException as error:
            if type(error) is ReloomError or not draft.journal.jobs:
                with suppress(StorageError, OSError):
                    draft.discard()
                raise
            remedy = f"Run the same command with --resume to go on. The work so far is in {draft.partial}."
            if isinstance(error, StorageError):
                raise StorageError(f"{error}\n{remedy}") from None
            error.add_note(remedy)
            raise


class _Recorder:
    """Journals finished jobs in batches, while the workers go on."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._pending: list[tuple[Job, Done]] = []
        self._recorded_at = time.monotonic()

    def add(self, job: Job, done: Done) -> None:
        self._pending.append((job, done))
        if time.monotonic() - self._recorded_at >= self._draft.journal_seconds:
            self._record()

    def _record(self) -> None:
        # Taken first: a flush that failed may claim to succeed the second time.
        pending, self._pending = self._pending, []
        if pending:
            files = {job.file for job, _ in pending}
            self._draft.record_jobs({job.number: done for job, done in pending}, files)
        self._recorded_at = time.monotonic()

    def __enter__(self) -> "_Recorder":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with suppress(*((StorageError, OSError) if failure else ())):
            self._record()
