"""Writes to any fsspec file system, a file to a job. With no rename to count on, the order of files is all."""

import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import PurePosixPath
from typing import TypeVar

from reloom.errors import ReloomError, StorageError
from reloom.publish.base import PARTIAL, Draft
from reloom.publish.jobs import Blocks, Job, Writer, plan_jobs
from reloom.publish.journal import Journal
from reloom.publish.lease import Lease
from reloom.storage.location import Location
from reloom.storage.remote import RemoteFiles
from reloom.storage.threads import in_threads
from reloom.tensor.output import OutputFile

Result = TypeVar("Result")

_REQUESTS_AT_ONCE = 8


class RemoteDraft(Draft):
    journal_seconds = 2.0

    def __init__(self, destination: Location, files: RemoteFiles) -> None:
        if files.protocol in ("http", "hf", "zip", "tar"):
            raise ReloomError(f"reloom reads {files.protocol}:// but does not write it: {destination}")
        # Inside the destination: it may be a whole bucket, or the only prefix that the user may write.
        super().__init__(destination, destination / PARTIAL)
        self._files, self._fs = files, files.fs
        self._lease = Lease(files, (self.partial / "lock").path)
        self._header = (self.partial / "journal").path
        self._entries = 0
        self._sizes: Mapping[str, int] = {}
        self._last: Collection[str] = ()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        if not self._lease.acquire():
            raise self.in_use()
        try:
            self._read_journal()
            yield
        finally:
            with suppress(StorageError):  # an outage must not hide what happened first
                if self._files.content(self._header) is None:
                    self.discard()
                self._lease.release()
                self._remove_folders([self.partial.path, self.destination.path])

    def _read_journal(self) -> None:
        if header := self._files.content(self._header):
            self.journal = Journal.parse([header])
            found = set(self._files.afresh().names(self.partial.path))
            while posixpath.basename(self._entry(self._entries)) in found:
                self._entries += 1
            entries = at_once(self._files.content, map(self._entry, range(self._entries)))
            self.journal = Journal.parse([header, *(entry or b"" for entry in entries)])

    def _entry(self, number: int) -> str:
        return f"{self._header}-{self.journal.run}-{number}"

    def _append(self, entry: bytes) -> None:
        self._lease.require_held()
        self._files.put(self._entry(self._entries), entry)
        self._entries += 1

    def is_occupied(self) -> bool:
        return bool(self._present()) or self._files.afresh().is_file(self.destination.path)

    def _present(self) -> set[str]:
        files = self._files.afresh()
        is_folder = files.is_dir(self.destination.path)
        return set(files.names(self.destination.path)) - {PARTIAL} if is_folder else set()

    def cut(self, files: Sequence[OutputFile]) -> list[Job]:
        return plan_jobs(files, job_bytes=1 << 62)

    def begin(self, journal: Journal, *, replacing: bool, checking: bool) -> None:
        journal.staged = replacing or checking
        journal.cleared = not journal.staged
        self._store(journal)

    def _store(self, journal: Journal) -> None:
        self._files.put(self._header, journal.whole())
        self.journal, self._entries = journal, 0

    @property
    def _folder(self) -> Location:
        return self.partial / self.journal.run if self.journal.staged else self.destination

    def prepare(self, sizes: Mapping[str, int], jobs: Sequence[Job], last: Collection[str]) -> None:
        self._sizes, self._last = sizes, last
        folder = self._folder.afresh()
        for job in jobs:
            file = folder / job.file
            if job.number in self.journal.jobs and not (file.is_file() and file.size() == job.size):
                del self.journal.jobs[job.number]

    def writer(self, job: Job, on_cluster: bool) -> Writer:
        return partial(_write_file, self._files, (self._folder / job.file).path)

    def assemble(self) -> Location:
        return self._folder.afresh()

    def publish(self, survey: Callable[[], dict[str, str]]) -> None:
        if not self.journal.cleared:
            doomed = survey()
            self.record(publishing=True, doomed=doomed)
            paths = [(self.destination / name).path for name in doomed]
            for group in (paths[:1], paths[1:-1], paths[-1:]):  # all before any new file, so that none mix
                at_once(self._remove_file, group)
            self._remove_emptied(doomed)
            self.record(cleared=True)
        self._in_order(self._place)

    def _remove_emptied(self, names: Iterable[str]) -> None:
        folders = {str(up) for name in names for up in PurePosixPath(name).parents[:-1]}
        self._remove_folders((self.destination / folder).path for folder in folders)

    def _in_order(self, finish: Callable[[str], None]) -> None:
        at_once(finish, [name for name in self._sizes if name not in self._last])
        for name in self._last:
            finish(name)

    def _place(self, name: str) -> None:
        if self.journal.staged:
            staged, final = (self._folder / name).path, (self.destination / name).path
            self._files.make_parent(final)
            self._files.request(final, "written", partial(self._fs.cp_file, staged, final))

    def discard(self) -> None:
        self._lease.require_held()
        own = [(self.destination / name).path for name in self.journal.files]
        if self.journal.cleared and not self._files.afresh().is_file(own[-1]):
            at_once(self._remove_file, own)
            self._remove_emptied(self.journal.files)
        self._remove_file(self._header)
        self.journal = Journal()
        self._remove(self.partial.path, but=(self.partial / "lock").path)

    def _remove(self, folder: str, but: str) -> None:
        self._fs.invalidate_cache()
        found = self._files.request(
            folder, "listed", partial(self._fs.find, folder, withdirs=True, detail=True)
        )
        doomed = {path: entry for path, entry in found.items() if not (path + "/").startswith(but + "/")}
        at_once(self._remove_file, [path for path, entry in doomed.items() if entry["type"] != "directory"])
        self._remove_folders(path for path, entry in doomed.items() if entry["type"] == "directory")

    def _remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.request(path, "removed", partial(self._fs.rm_file, path))

    def _remove_folders(self, paths: Iterable[str]) -> None:
        for path in sorted(set(paths), reverse=True) if self._files.has_folders else ():
            with suppress(Exception):  # each file system has its own way of saying "not empty"
                self._fs.rmdir(path)


def at_once(work: Callable[[str], Result], items: Iterable[str]) -> list[Result]:
    """Gives the results of small requests, in order."""
    listed = list(items)
    results = dict(in_threads(work, listed, _REQUESTS_AT_ONCE))
    return [results[item] for item in listed]


def _write_file(files: RemoteFiles, path: str, blocks: Blocks) -> str:
    def write() -> None:
        with files.fs.open(path, "wb") as file:
            for block in blocks():
                file.write(block)

    files.make_parent(path)
    files.request(path, "written", write)
    return ""
