"""Writes to S3, a part of a multipart upload to a job.

Parts are invisible until their upload is completed. So they go straight to the final keys, and an output
that is being replaced stays whole beneath them.
"""

import io
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from reloom.errors import ReloomError, StorageError
from reloom.publish.jobs import JOB_BYTES, Blocks, Job, Writer
from reloom.publish.journal import Journal
from reloom.publish.parts import plan_equal_jobs
from reloom.publish.remote import RemoteDraft, at_once
from reloom.storage.location import Location
from reloom.storage.remote import RemoteFiles
from reloom.tensor.output import OutputFile

# docs.aws.amazon.com/AmazonS3/latest/userguide/qfacts.html
MAX_PARTS = 10_000
MAX_OBJECT_BYTES = 5 << 40
PARTS_PER_PAGE = 1000

_RUN = "reloom-run"  # in an object's metadata: tells an upload that was completed from one that was aborted


class S3Draft(RemoteDraft):
    def __init__(self, destination: Location, files: RemoteFiles) -> None:
        super().__init__(destination, files)
        self._parts: dict[str, list[Job]] = {}
        self._completed: set[str] = set()

    def cut(self, files: Sequence[OutputFile]) -> list[Job]:
        if huge := next((file for file in files if file.size > MAX_OBJECT_BYTES), None):
            raise ReloomError(
                f"{huge.name} would have {huge.size:,} bytes; S3's limit is 5 TiB. Shard it more."
            )
        job_bytes = JOB_BYTES
        while max(file.size for file in files) > MAX_PARTS * job_bytes:
            job_bytes *= 2
        return plan_equal_jobs(files, job_bytes)

    def begin(self, journal: Journal, *, replacing: bool, checking: bool) -> None:
        journal.staged = checking  # parts cannot be read back
        self._store(journal)

    def prepare(self, sizes: Mapping[str, int], jobs: Sequence[Job], last: Collection[str]) -> None:
        self._sizes, self._last, self._parts = sizes, last, {name: [] for name in sizes}
        for job in jobs:
            if job.size:
                self._parts[job.file].append(job)
        wanted = [name for name in sizes if sizes[name]]
        lost = [
            name for name, is_kept in zip(wanted, at_once(self._review, wanted), strict=True) if not is_kept
        ]
        self.record(uploads=dict(zip(lost, at_once(self._create, lost), strict=True)))

    def _review(self, name: str) -> bool:
        """Tells whether the file still has its upload, which a bucket's lifecycle rule may have aborted."""
        receipts: dict[int, str] = {}
        if name in self.journal.uploads:
            if self._is_completed(name):
                self._completed.add(name)
                return True
            with suppress(FileNotFoundError):
                receipts = self._receipts(name)
                if not receipts:  # which is also how SeaweedFS lists an upload that is gone
                    self._on_upload("abort_multipart_upload", name)
        for job in self._parts[name]:
            done = self.journal.jobs.get(job.number)
            if done and receipts.get(job.part) != done.receipt.strip('"'):
                del self.journal.jobs[job.number]
        return bool(receipts)

    def _receipts(self, name: str) -> dict[int, str]:
        receipts: dict[int, str] = {}
        page: dict[str, Any] = {"IsTruncated": True, "NextPartNumberMarker": 0}
        while page.get("IsTruncated"):
            marker = page["NextPartNumberMarker"]
            page = self._on_upload("list_parts", name, PartNumberMarker=marker, MaxParts=PARTS_PER_PAGE)
            receipts |= {part["PartNumber"]: part["ETag"].strip('"') for part in page.get("Parts", [])}
        return receipts

    def _is_completed(self, name: str) -> bool:
        try:
            found = _call(self._files, "head_object", self._path(name))
        except FileNotFoundError:
            return False
        return {key.lower(): value for key, value in found["Metadata"].items()}.get(_RUN) == self.journal.run

    def _create(self, name: str) -> str:
        upload = _call(
            self._files, "create_multipart_upload", self._path(name), Metadata={_RUN: self.journal.run}
        )
        return str(upload["UploadId"])

    def _path(self, name: str) -> str:
        return (self._folder / name).path

    def _on_upload(self, method: str, name: str, **arguments: Any) -> Any:
        return _call(self._files, method, self._path(name), UploadId=self.journal.uploads[name], **arguments)

    def writer(self, job: Job, on_cluster: bool) -> Writer:
        return partial(
            _upload_part, self._files, self._path(job.file), self.journal.uploads.get(job.file), job.part
        )

    def assemble(self) -> Location:
        if self.journal.staged:
            self._in_order(self._complete)
        return super().assemble()

    def _place(self, name: str) -> None:
        if self.journal.staged:
            super()._place(name)
        else:
            self._complete(name)

    def _complete(self, name: str) -> None:
        parts = [
            {"PartNumber": j.part, "ETag": self.journal.jobs[j.number].receipt} for j in self._parts[name]
        ]
        if not parts:
            self._files.put(self._path(name), b"")
        elif name not in self._completed:
            try:
                self._on_upload("complete_multipart_upload", name, MultipartUpload={"Parts": parts})
            except FileNotFoundError:
                if not self._is_completed(name):  # by an attempt whose answer was lost
                    raise _aborted(self._files, self._path(name)) from None
            self._completed.add(name)

    def discard(self) -> None:
        def abort(name: str) -> None:
            with suppress(FileNotFoundError):
                self._on_upload("abort_multipart_upload", name)

        self._lease.require_held()
        at_once(abort, self.journal.uploads.keys() - self._completed)
        super().discard()


def _call(files: RemoteFiles, method: str, path: str, **arguments: Any) -> Any:
    bucket, key, _ = files.fs.split_path(path)
    return files.request(
        path, "written", partial(files.fs.call_s3, method, Bucket=bucket, Key=key, **arguments)
    )


def _upload_part(files: RemoteFiles, path: str, upload: str | None, part: int, blocks: Blocks) -> str:
    buffer = io.BytesIO()
    buffer.writelines(blocks())
    if not (body := buffer.getvalue()):
        return ""
    try:
        return str(_call(files, "upload_part", path, UploadId=upload, PartNumber=part, Body=body)["ETag"])
    except FileNotFoundError:
        raise _aborted(files, path) from None


def _aborted(files: RemoteFiles, path: str) -> StorageError:
    return StorageError(f"The upload of {files.show(path)} was aborted on the server.")
