"""Takes a plan to a published output, so that a crash at any point loses nothing and shows nothing partial."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from reloom.compare.source_checks import Integrity
from reloom.conversion.identity import identify, is_of_this_version, require_same
from reloom.conversion.planning import Plan
from reloom.conversion.replacing import files_to_remove, require_replaceable
from reloom.conversion.report import Report
from reloom.errors import ReloomError, StorageError
from reloom.opening.stored_report import REPORT_FILE, stored_report
from reloom.publish.base import Draft
from reloom.publish.jobs import Job, Span, Task, in_waves, needs_of
from reloom.publish.journal import Done, Journal
from reloom.publish.ordering import in_groups
from reloom.publish.recorder import Recorder
from reloom.storage.location import Location
from reloom.storage.shared_reads import SharedReads
from reloom.storage.urls import without_credentials
from reloom.tensor.tally import Tally
from reloom.workers.source_order import in_stages
from reloom.workers.threads import Demand, Progress, Threads, Workers, spread


@contextmanager
def refusing_to_write(destination: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = without_credentials(str(error.strerror or error)).rstrip(".")
        raise StorageError(f"{destination} cannot be written: {reason}.") from None


@dataclass(kw_only=True)
class Publication:
    plan: Plan
    draft: Draft
    stamps: Mapping[str, str]  # of the source's files
    options: Mapping[str, object]  # all that decide the output
    check: bool
    overwrite: bool
    resume: bool
    workers: Workers
    progress: Progress
    can_resume: bool = True  # a model in memory has moved on by then
    _warnings: list[str] = field(default_factory=list)  # that come too late for the stored report

    def run(self) -> Report:
        draft = self.draft
        with refusing_to_write(draft.destination), draft.claimed():
            was_finished = self.resume and not draft.journal.identity and self._is_finished()
            if was_finished:
                self._check(draft.destination.afresh())
            else:
                self._publish()
        report = self.plan.report
        warnings = [*report.warnings, *self._warnings]
        return replace(report, warnings=warnings, checked=self.check, was_finished=was_finished)

    def _is_finished(self) -> bool:
        folder = self.draft.destination.afresh()
        return stored_report(folder).get("fingerprint") == self.plan.report.fingerprint and all(
            (folder / name).is_file() and (folder / name).size() == size
            for name, size in self.plan.report.files.items()
        )

    def _publish(self) -> None:
        draft = self.draft
        # A live run's folder gains logs and saves.
        if self.resume and "left_behind" in draft.journal.identity:
            self.plan = self.plan.reporting(left_behind=draft.journal.identity["left_behind"])
        jobs = draft.cut(self.plan.files)
        identity = identify(self.stamps, self.options, jobs, self.plan.model.config.get("model_type"))
        identity["left_behind"] = self.plan.report.left_behind
        identity["solution"] = self.plan.source.solution
        self._admit(identity)
        with self._keeping_work():
            if not draft.is_published():
                self._build(jobs, identity)
                draft.publish(self._survey_again)
            draft.discard()

    def _admit(self, identity: dict[str, Any]) -> None:
        """Settles what becomes of earlier work, and of what is in the destination."""
        draft, earlier = self.draft, self.draft.journal
        self._begun, self._is_replacing = earlier.doomed, False
        if self.resume and earlier.identity and is_of_this_version(earlier.identity):
            is_solved_alike = earlier.identity.get("solution") == identity["solution"]
            own_plan = {} if is_solved_alike else {"plan": identity["plan"]}
            require_same({**earlier.identity, **own_plan}, identity, draft.destination)
            if not is_solved_alike:
                draft.discard()
        elif earlier.jobs and not (self.overwrite or self.resume):
            raise ReloomError(
                f"A conversion to {draft.destination} was interrupted. "
                "Add --resume to finish it, or --overwrite to start again.",
                code="unfinished_output",
            )
        else:
            if self.resume and earlier.identity:
                self._warnings.append(
                    "Another version of reloom began this conversion, so it was started again."
                )
            draft.discard()
        if draft.journal.cleared or draft.journal.stamps:  # some files there are this conversion's own
            return
        if not earlier.identity and draft.is_occupied():
            require_replaceable(draft.destination, self.overwrite, self.resume)
        self._is_replacing = bool(self._survey())

    def _survey(self) -> dict[str, str]:
        if not self.draft.is_occupied():
            return {}
        return files_to_remove(
            self.draft.destination, self.plan.layout, self.plan.files, self.overwrite, self._begun
        )

    def _survey_again(self) -> dict[str, str]:
        try:
            return self._survey()
        # Something has appeared meanwhile, so the work is worth keeping.
        except ReloomError as refusal:
            raise StorageError(str(refusal), code=refusal.code) from None

    def _build(self, jobs: Sequence[Job], identity: dict[str, Any]) -> None:
        draft, files = self.draft, self.plan.files
        integrity = Integrity(self.plan.source, self.workers, self.progress)
        integrity.before()
        last = [REPORT_FILE, *(file.name for file in files if file.makes_loadable)]
        sizes = {file.name: file.size for file in files}
        if not draft.journal.identity:
            order = [*(name for name in sizes if name not in last), *last]
            journal = Journal(identity, files=order, doomed=self._begun)
            draft.begin(journal, replacing=self._is_replacing, checking=self.check)
        draft.prepare(sizes, jobs, last)
        self._written = sum(job.size for job in jobs if job.number in draft.journal.jobs)
        tally = integrity.tally if integrity.tally.kinds and not self.check else None
        self._write([job for job in jobs if job.file not in last], identity["bytes"], tally)
        if self.check:  # which verifies every checksum
            self.plan.source.require_unchanged()
        else:
            integrity.after([*self.plan.model.tensors.values(), *self.plan.model.moments.values()])
        for name in last:
            draft.prepare_last(name, sizes[name])
            self._write([job for job in jobs if job.file == name], identity["bytes"])
        self._check(draft.assemble())

    @property
    def _scratch(self) -> str | None:
        """The disk that takes the output has room for a part of the source, which the system's own may not."""
        return self.draft.partial.path if self.draft.partial.is_local else None

    def _check(self, folder: Location) -> None:
        if self.check:
            from reloom.compare.check import check_output

            plan = self.plan
            self._warnings += check_output(
                plan.model, plan.source, plan.layout, folder, self.workers, self.progress, self._scratch
            )

    def _write(self, jobs: Sequence[Job], total: int, tally: Tally | None = None) -> None:
        draft = self.draft
        left = {job.number: job for job in jobs if job.number not in draft.journal.jobs}
        stages = in_stages(
            list(left.values()),
            Job.tensors,
            self.workers,
            needs=lambda job: [left[number] for number in job.needs & left.keys()],
            scratch=self._scratch,
        )
        for wave in (wave for stage in stages for wave in in_waves(stage)):
            results = spread(_run_in_turn, self._turns(wave, tally), self.workers, self._demand)
            with Recorder(draft) as recorder, closing(results):
                for task, result in (pair for tasks, own in results for pair in zip(tasks, own, strict=True)):
                    recorder.add(task.job, result)
                    self._written += task.job.size
                    self.progress("Writing", self._written, total)

    def _turns(self, wave: Sequence[Job], tally: Tally | None) -> list[list[Task]]:
        """Gives what a worker does at a time: one job, or on a cluster all that share reads of remote files."""
        draft, on_cluster = self.draft, not isinstance(self.workers, Threads)
        is_remote = not all(file.is_local for file in self.plan.source.files)
        sums = {number: done.sums for number, done in draft.journal.jobs.items()}
        turns: list[list[Task]] = []
        for group in in_groups(wave) if is_remote or not on_cluster else ([job] for job in wave):
            shared = SharedReads(partial(needs_of, group)) if is_remote and len(group) > 1 else None
            tasks = [Task(j, j.sums_for(sums), draft.writer(j, on_cluster), tally, shared) for j in group]
            turns += [tasks] if on_cluster else [[task] for task in tasks]
        return turns

    def _demand(self, tasks: Sequence[Task]) -> Demand:
        job = tasks[0].job
        demand = Demand.of(job.work, (piece.tensor for piece in job.pieces if isinstance(piece, Span)))
        return demand._replace(cache=job.size if self.draft.fills_the_cache else 0)

    @contextmanager
    def _keeping_work(self) -> Iterator[None]:
        """Finished jobs outlive any failure but a refusal of the checkpoint, which would only come again."""
        draft = self.draft
        try:
            with refusing_to_write(draft.destination):
                yield
        except BaseException as error:
            if type(error) is ReloomError or not (draft.journal.jobs and self.can_resume):
                with suppress(StorageError, OSError):
                    draft.discard()
                raise
            remedy = f"Run the same command with --resume to go on. The work so far is in {draft.partial}."
            if isinstance(error, StorageError):
                raise StorageError(f"{error}\n{remedy}", code=error.code) from None
            error.add_note(remedy)
            raise


def _run_in_turn(tasks: Sequence[Task]) -> list[Done]:
    return [Done(*task.run()) for task in tasks]
