"""Where bytes are stored, and how they are read."""

import io
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, BinaryIO, Protocol

from reloom.errors import ReloomError
from reloom.storage.local import LocalFiles
from reloom.storage.urls import is_url

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_TEXT_BYTES = 100_000_000
MAX_NESTING = 32  # of JSON and YAML


class ByteSource(Protocol):
    """Bytes that a tensor can be a view of. Must be picklable, and safe to read from many threads."""

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        """Fills each buffer from its offset, in full, or raises ReloomError."""


class FileSystem(Protocol):
    def afresh(self) -> "FileSystem":
        """Gives the same, with no memory of what it held."""

    def show(self, path: str) -> str:
        """Gives the path as users know it, without credentials."""

    def stamp(self, path: str) -> str:
        """Gives text that changes when the file does, as of the first look at it."""

    def require_unchanged(self, paths: Iterable[str]) -> None:
        """Raises ReloomError if a file is no longer what it was at the first look."""

    def is_file(self, path: str) -> bool: ...
    def is_dir(self, path: str) -> bool: ...
    def names(self, path: str) -> list[str]: ...
    def size(self, path: str) -> int: ...
    def read_ranges(self, path: str, ranges: Iterable[tuple[int, memoryview]]) -> None: ...


_noted: ContextVar["dict[Location, bool] | None"] = ContextVar("noted", default=None)


@contextmanager
def noting_files(apart: bool = False) -> Iterator["dict[Location, bool]"]:
    """Collects each file whose size is asked, as every container asks of a file that holds tensors, and
    whether it may be read later. A block within another adds to the outer one's, unless it is `apart`."""
    noted = outer if (outer := _noted.get()) is not None and not apart else {}
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder. Layouts and containers touch storage through this class alone."""

    path: str
    files: FileSystem = field(default_factory=LocalFiles, hash=False)

    @classmethod
    def of(cls, path: "str | os.PathLike[str] | Location") -> "Location":
        if isinstance(path, Location):
            return path
        if is_url(path):
            from reloom.storage.remote import connect

            files, root = connect(str(path))
            return cls(root or "/") if files.protocol == "file" else cls(root, files)
        if re.match("(s3a?|gc?s|az|abfss?|https?|hf|s?ftp):/[^/]", os.fspath(path)):
            raise ReloomError(
                "A URL has lost a slash of its `://`, as it does in a pathlib.Path. Give it as text."
            )
        # Links are not resolved: a Hub cache's files are links into a folder of nameless blobs.
        return cls(os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/"))

    def __str__(self) -> str:
        return self.files.show(self.path)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    @property
    def is_local(self) -> bool:
        return isinstance(self.files, LocalFiles)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(posixpath.dirname(self.path), self.files)

    def __truediv__(self, name: str) -> "Location":
        """Gives an entry of this folder. Names often come from untrusted files, so none may lead outside."""
        if not name or name.startswith("/") or "\0" in name or ".." in name.replace("\\", "/").split("/"):
            raise ReloomError(f"{self}: the file name {name!r} leads out of the checkpoint's folder.")
        return Location(posixpath.join(self.path, name), self.files)

    def afresh(self) -> "Location":
        """Gives the same place, with no memory of what was there."""
        return Location(self.path, self.files.afresh())

    def stamp(self) -> str:
        return self.files.stamp(self.path)

    def is_file(self) -> bool:
        return self.files.is_file(self.path)

    def is_dir(self) -> bool:
        return self.files.is_dir(self.path)

    def names(self) -> list[str]:
        """Gives the sorted entries of a folder; none for anything else."""
        return sorted(self.files.names(self.path)) if self.is_dir() else []

    def matching(self, globs: Iterable[str]) -> list[str]:
        """Gives the files in this folder whose relative names match. `*` matches no slash."""
        steps, found = [glob.partition("/") for glob in globs], []
        for name in self.names() if steps else ():
            rests = [rest for first, _, rest in steps if fnmatchcase(name, first)]
            if rests and name != ".git":
                entry = Location(posixpath.join(self.path, name), self.files)
                found += [name] if "" in rests and entry.is_file() else []
                found += (
                    [f"{name}/{inner}" for inner in entry.matching(filter(None, rests))] if any(rests) else []
                )
        return found

    def size(self) -> int:
        size = self.files.size(self.path)
        if (noted := _noted.get()) is not None:
            noted[self] = True
        return size

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        self.files.read_ranges(self.path, ranges)

    def read(self, offset: int, length: int) -> bytes:
        """Gives exactly `length` bytes. The caller bounds `length`, since it is allocated before reading."""
        buffer = bytearray(length)
        self.read_ranges([(offset, memoryview(buffer))])
        return bytes(buffer)

    def head(self, length: int) -> bytes:
        return self.read(0, min(length, self.files.size(self.path)))

    def read_all(self, limit: int = MAX_TEXT_BYTES) -> bytes:
        size = self.files.size(self.path)
        if size > limit:
            raise ReloomError(
                f"{self} has {size:,} bytes; the limit for such a file is {limit:,}.", code="limit"
            )
        if (noted := _noted.get()) is not None:
            noted.setdefault(self, False)
        return self.read(0, size)

    def read_text(self) -> str:
        try:
            return self.read_all().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ReloomError(f"{self} is not UTF-8 text: {error}") from None

    def open(self, start: int = 0, length: int | None = None) -> BinaryIO:
        """Gives a buffered, seekable stream over part of the file, whose position 0 is `start`."""
        return io.BufferedReader(_Window(self, start, self.size() - start if length is None else length))


@dataclass(frozen=True)
class InMemory:
    content: bytes

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        for offset, buffer in ranges:
            buffer[:] = memoryview(self.content)[offset : offset + len(buffer)]


class _Window(io.RawIOBase):
    def __init__(self, file: Location, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        wanted = memoryview(buffer)[: max(0, self._length - self._position)]
        if len(wanted):
            self._file.read_ranges([(self._start + self._position, wanted)])
        self._position += len(wanted)
        return len(wanted)
