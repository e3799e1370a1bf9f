"""Files behind an fsspec URL."""

import errno
import posixpath
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias, TypeVar
from urllib.parse import unquote

from reloom.errors import ReloomError, StorageError
from reloom.storage.coalescing import read_coalesced
from reloom.storage.local import changed
from reloom.storage.urls import without_credentials

Result = TypeVar("Result")
Entry: TypeAlias = dict[str, Any]  # as fsspec describes a file or folder

RETRY_PAUSES = (0.25, 1.0, 4.0)  # seconds

_LASTING = (FileNotFoundError, FileExistsError, PermissionError, ValueError, TypeError, NotImplementedError)
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "Last-Modified", "modify")


def connect(url: str) -> tuple["RemoteFiles", str]:
    """Gives the file system of `url`, with nothing remembered from earlier use, and the path within it."""
    if url.startswith(("s3://", "s3a://")) and without_credentials(url) != url.partition("?")[0]:
        raise ReloomError(
            f"{without_credentials(url)} was given with credentials in it, which S3 does not take. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
        )
    files = (WebFiles if url.startswith(("http://", "https://")) else RemoteFiles)(url)
    return files, files.root


class RemoteFiles:
    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        self.url, self.shown_url = url, without_credentials(url)
        try:
            self.fs, root = url_to_fs(url)
        except ImportError as error:
            remedy = "Install reloom's `s3` extra." if "s3fs" in str(error) else self._reason(error)
            raise ReloomError(f"{self.shown_url} needs a package that is not installed. {remedy}") from None
        except Exception as error:
            raise ReloomError(f"{self.shown_url} cannot be opened: {self._reason(error)}.") from None
        self.fs.invalidate_cache()
        self.root: str = root.rstrip("/")
        self.protocol: str = self.fs.protocol if isinstance(self.fs.protocol, str) else self.fs.protocol[0]
        # The others, such as FTP and archives, share one connection or one position in a file.
        is_concurrent = self.fs.async_impl or self.protocol == "hf"
        self._turn: AbstractContextManager[object] = nullcontext() if is_concurrent else threading.RLock()
        self.has_folders = not self.fs.async_impl  # in an object store, making one would make a bucket
        self._entries: dict[str, Entry | None] = {}
        self._listings: dict[str, list[str]] = {}

    def __reduce__(self) -> tuple[type["RemoteFiles"], tuple[str]]:
        return type(self), (self.url,)

    def afresh(self) -> "RemoteFiles":
        return type(self)(self.url)

    def show(self, path: str) -> str:
        """Gives the URL of `path`, without credentials."""
        first, *chained = self.shown_url.split("::")
        first = first.rstrip("/")
        if self.root and first.endswith(self.root):
            return "::".join([first.removesuffix(self.root) + path, *chained])
        if (path + "/").startswith(self.root + "/"):
            return self.shown_url.rstrip("/") + path.removeprefix(self.root)
        return f"{self.protocol}://{path}"

    def request(self, path: str, verb: str, action: Callable[[], Result]) -> Result:
        """Runs `action`, and tries it again after a passing error. FileNotFoundError and FileExistsError are the
        caller's."""
        pauses = list(RETRY_PAUSES)
        while True:
            try:
                with self._turn:
                    return action()
            except (ReloomError, FileNotFoundError, FileExistsError):
                raise
            except Exception as error:  # each file system has errors of its own
                if not pauses or not _may_pass(error):
                    raise StorageError(
                        f"{self.show(path)} cannot be {verb}: {self._reason(error)}."
                    ) from None
            time.sleep(pauses.pop(0))

    def _reason(self, error: Exception) -> str:
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        return without_credentials(" ".join(text.split()))[:300].rstrip(".")

    def content(self, path: str) -> bytes | None:
        """Gives all that a small file holds at this moment, if it exists."""
        try:
            self.fs.invalidate_cache(path)
            return bytes(self.request(path, "read", partial(self.fs.cat_file, path)))
        except FileNotFoundError:
            return None

    def put(self, path: str, content: bytes, mode: str = "overwrite") -> None:
        self.make_parent(path)
        self.request(path, "written", partial(self.fs.pipe_file, path, content, mode=mode))

    def make_parent(self, path: str) -> None:
        if self.has_folders:
            self.request(path, "written", partial(self.fs.makedirs, posixpath.dirname(path), exist_ok=True))

    def is_file(self, path: str) -> bool:
        return (entry := self._entry(path)) is not None and entry["type"] != "directory"

    def is_dir(self, path: str) -> bool:
        return (entry := self._entry(path)) is not None and entry["type"] == "directory"

    def names(self, path: str) -> list[str]:
        if path not in self._listings:
            try:
                listed = self.request(path, "listed", partial(self.fs.ls, path, detail=True))
            except FileNotFoundError:
                listed = []
            found = {
                posixpath.basename(name): entry
                for entry in listed
                if (name := entry["name"].rstrip("/")) != path  # consoles store a folder as an empty object
            }
            for name, entry in found.items():
                if not self._entries.get(known := posixpath.join(path, name)):  # the first look is the pin
                    self._entries[known] = entry
            self._listings[path] = list(found)
        return self._listings[path]

    def size(self, path: str) -> int:
        entry = self._entry(path)
        if entry is None:
            raise ReloomError(f"{self.show(path)} is missing.", code="not_found")
        if entry["type"] == "directory" or entry["size"] is None:
            raise ReloomError(f"{self.show(path)} is not a file of a known size.")
        return int(entry["size"])

    def stamp(self, path: str) -> str:
        entry = self._entry(path) or {}
        version = next((entry[key] for key in _VERSION_KEYS if entry.get(key)), "")
        return f"{entry.get('size')} {version}"

    def require_unchanged(self, paths: Iterable[str]) -> None:
        now = self.afresh()
        for path in paths:
            if not now.is_file(path):
                raise StorageError(f"{self.show(path)} is missing.")
            if now.stamp(path) != self.stamp(path):
                raise changed(self.show(path))

    def _entry(self, path: str) -> Entry | None:
        if path not in self._entries and posixpath.dirname(path) not in self._listings:
            try:
                self._entries[path] = self.request(path, "read", partial(self._describe, path))
            except FileNotFoundError:
                self._entries[path] = None
        return self._entries.get(path)

    def _describe(self, path: str) -> Entry:
        # Layouts look in the folders above the one that they are given, for a run's own files.
        if self.protocol == "hf" and path.split("/")[:2] != self.root.split("/")[:2]:
            raise FileNotFoundError(path)  # another repository
        try:
            return dict(self.fs.info(path))
        except NotADirectoryError:
            raise FileNotFoundError(path) from None
        except PermissionError:
            if (path + "/").startswith(self.root + "/"):
                raise
            raise FileNotFoundError(path) from None

    def read_ranges(self, path: str, ranges: Iterable[tuple[int, memoryview]]) -> None:
        read_coalesced((self, path), partial(self._fetch, path), ranges)

    def _fetch(self, path: str, start: int, needed: int, stop: int) -> bytes:
        try:
            data = self.request(path, "read", partial(self._range, path, start, stop))
        except FileNotFoundError:
            raise StorageError(f"{self.show(path)} is missing.") from None
        if start + len(data) < needed:
            raise ReloomError(
                f"{self.show(path)} is cut short: it ends before byte {needed:,}.", code="damaged"
            )
        if start + len(data) > stop:
            raise ReloomError(
                f"{self.show(path)}: the server does not offer ranges. Download the checkpoint."
            )
        return data

    def _range(self, path: str, start: int, stop: int) -> bytes:
        options = {"cache_type": "none"} if self.protocol == "hf" else {}  # or it reads 5 MB ahead
        return bytes(self.fs.cat_file(path, start=start, end=stop, **options))


class WebFiles(RemoteFiles):
    """fsspec takes every HTTP address for a file, and every error for a missing one."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        address, mark, query = url.partition("?")
        scheme, _, rest = address.partition("://")
        host, _, root = rest.partition("/")
        # The query goes with every request, as a signature for a whole folder must.
        self._server, self._query, self.root = f"{scheme}://{host}", mark + query, "/" + root.rstrip("/")

    def show(self, path: str) -> str:
        return without_credentials(self._server) + path

    def names(self, path: str) -> list[str]:
        listing = partial(self.fs.ls, f"{self._server}{path.rstrip('/')}/{self._query}", detail=False)
        try:
            links = self.request(path, "listed", listing)
        except FileNotFoundError:
            return []
        names = {unquote(link.rstrip("/").rpartition("/")[2]) for link in links}
        return [name for name in names if name and not set(name) & set("/?#") and name not in (".", "..")]

    def _describe(self, path: str) -> Entry:
        try:
            entry = self.fs.info(self._server + path + self._query)
        except FileNotFoundError as error:
            # A server that keeps its listings private answers 403 for what it does not have.
            if getattr(error.__cause__, "status", None) in ((404,) if path == self.root else (403, 404)):
                raise
            raise (error.__cause__ or error) from None
        is_page = entry.get("mimetype") == "text/html"
        return dict(entry, type="directory" if is_page else "file")

    def _range(self, path: str, start: int, stop: int) -> bytes:
        url = self._server + path + self._query
        with self.fs.open(url, cache_type="none", size=self.size(path)) as file:
            file.seek(start)
            try:
                return bytes(file.read(stop - start))
            except ValueError:
                raise ReloomError(
                    f"{self.show(path)}: the server does not offer ranges. Download the checkpoint."
                ) from None


def _may_pass(error: Exception) -> bool:
    if any(type(cause).__module__.startswith("botocore") for cause in (error, error.__cause__)):
        return False  # botocore has already retried what can pass
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    return not isinstance(error, _LASTING) and getattr(error, "errno", None) not in (
        errno.ENOSPC,
        errno.EROFS,
    )
