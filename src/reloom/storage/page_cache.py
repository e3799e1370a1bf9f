"""Takes out of the page cache what a conversion's reads brought into it, and nothing that was there before.

Linux says which pages of a file are cached. That is noted a little ahead of the reads, before read-ahead can
change it. The latest pages stay for a while, since jobs that read the same bytes run close together.
All of this is advice: where a call is missing or fails, the cache fills as it does for any program.
"""

import ctypes
import errno
import mmap
import os
import re
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

KEPT_BYTES = 320 << 20  # The jobs of eight ranks' column cuts read 256 MB together.
_CELL_BYTES = 4 << 20  # A huge page is dropped only whole, and none lies across two cells.
_CELLS_AHEAD = 16  # Read-ahead is taken to reach no further.
_RWF_DONTCACHE = 0x80  # of Linux 6.14
_WRITE_AND_WAIT = 7  # These are all three flags of sync_file_range.
_ABSENT = re.compile(b"\0+")
_LOWEST_BIT = bytes(byte & 1 for byte in range(256))

Runs = tuple[tuple[int, int], ...]  # Each is an offset in a cell, and a length.


class _Thread(threading.local):
    is_sparing = False


class _Spell:
    """It lasts while any thread is sparing. What was noted of a file in an earlier one is out of date."""

    lock = threading.Lock()
    number = users = 0


_thread, _spell = _Thread(), _Spell()


@contextmanager
def sparing_the_cache() -> Iterator[None]:
    """Within this block, what this thread reads of local files does not stay in the cache."""
    before, _thread.is_sparing = _thread.is_sparing, sys.platform == "linux"
    with _spell.lock:
        _spell.number += not _spell.users
        _spell.users += 1
    try:
        yield
    finally:
        _thread.is_sparing = before
        with _spell.lock:
            _spell.users -= 1


def evict(descriptor: int, offset: int = 0, length: int = 0) -> None:
    """Drops the clean pages, and starts to write the others. A length of 0 reaches to the end."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def write_out(descriptor: int, offset: int, length: int) -> bool:
    """Waits until the disk has taken these bytes, drops the file's clean pages, and tells whether these went.

    Unlike a flush, it does not wait for the rest of the file, so the disk never runs out of work. Nor does it make
    anything durable. The kernel reports a failed write only once, so after an error here no flush can be trusted.
    """
    if sys.platform != "linux" or not length:
        return False
    has_failed = _libc().sync_file_range(descriptor, offset, length, _WRITE_AND_WAIT)
    if has_failed and (code := ctypes.get_errno()) not in (
        errno.ENOSYS,
        errno.EINVAL,
        errno.EOPNOTSUPP,
        errno.EPERM,
    ):
        raise OSError(code, os.strerror(code))
    evict(descriptor)
    middle = offset + length // 2
    return _cached_pages(descriptor, middle - middle % mmap.PAGESIZE, mmap.PAGESIZE) == b"\0"


class CachedFile:
    """What the cache lacked of one file before it was read."""

    def __init__(self, path: str, descriptor: int) -> None:
        self._path, self._status, self.spell = path, os.fstat(descriptor), _spell.number
        self._absent: dict[int, Runs] = {}
        self._lock = threading.Lock()
        self._surveyed: set[int] = set()
        # Of a file that the user neither owns nor may write, Linux calls every page cached, even past the end.
        past_end = -(-self._status.st_size // _CELL_BYTES) * _CELL_BYTES
        self.is_hidden = _cached_pages(descriptor, past_end, mmap.PAGESIZE) != b"\0"
        self._takes_uncached_reads = self.is_hidden

    def read_uncached(self, descriptor: int, offset: int, buffer: memoryview) -> int:
        """Has the kernel itself drop what this read brings in, and tells how many bytes it read."""
        if self._takes_uncached_reads:
            try:
                return os.preadv(descriptor, [buffer], offset, _RWF_DONTCACHE)
            except (OSError, NotImplementedError):  # If the file is at fault, the plain read says so.
                self._takes_uncached_reads = False
        return 0

    def will_read(self, descriptor: int, start: int, stop: int) -> None:
        if self.is_hidden:
            return
        first, last = start // _CELL_BYTES, (stop - 1) // _CELL_BYTES
        for stretch in range(first // _CELLS_AHEAD, last // _CELLS_AHEAD + 2):
            if stretch not in self._surveyed:
                self._survey(descriptor, stretch)
        for cell in range(first, last + 1):
            if cell in self._absent:
                _recent.add(self, cell)

    def was_cached(self, start: int, stop: int) -> bool:
        """Tells it of a range that `will_read` was given."""
        cells = range(start // _CELL_BYTES, (stop - 1) // _CELL_BYTES + 1)
        return not self.is_hidden and not any(cell in self._absent for cell in cells)

    def _survey(self, descriptor: int, stretch: int) -> None:
        with self._lock:
            if stretch in self._surveyed:
                return
            first, page, each = stretch * _CELLS_AHEAD, mmap.PAGESIZE, _CELL_BYTES // mmap.PAGESIZE
            length = min(_CELLS_AHEAD * _CELL_BYTES, self._status.st_size - first * _CELL_BYTES)
            pages = _cached_pages(descriptor, first * _CELL_BYTES, length) if length > 0 else b""
            for at in range(0, len(pages) if b"\0" in pages else 0, each):
                runs = _ABSENT.finditer(pages[at : at + each])
                if found := tuple((run.start() * page, len(run[0]) * page) for run in runs):
                    self._absent[first + at // each] = found
            self._surveyed.add(stretch)

    def absent_bytes(self, cell: int) -> int:
        return sum(length for _, length in self._absent[cell])

    def restore(self, cells: range) -> None:
        """Drops what these cells lacked at first."""
        with suppress(OSError):
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                if os.path.samestat(os.fstat(descriptor), self._status):
                    for cell in cells:
                        for offset, length in self._absent.get(cell, ()):
                            evict(descriptor, cell * _CELL_BYTES + offset, length)
            finally:
                os.close(descriptor)


def cached_file(known: dict[str, CachedFile], path: str, descriptor: int) -> CachedFile | None:
    """Gives nothing unless this thread is sparing the cache."""
    if not _thread.is_sparing:
        return None
    with _spell.lock:
        if path not in known or known[path].spell != _spell.number:
            known[path] = CachedFile(path, descriptor)
        return known[path]


class _Recent:
    """The cells that this process brought into the cache, with the last used at the end."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cells: OrderedDict[tuple[CachedFile, int], int] = OrderedDict()
        self._bytes = 0

    def add(self, file: CachedFile, cell: int) -> None:
        old = []
        with self._lock:
            if (file, cell) not in self._cells:
                self._cells[file, cell] = size = file.absent_bytes(cell)
                self._bytes += size
            self._cells.move_to_end((file, cell))
            while self._bytes > KEPT_BYTES:
                (holder, first), size = self._cells.popitem(last=False)
                self._bytes -= size
                # Read-ahead may have filled the next cells too, though nobody asked for them.
                ahead = range(first + 1, first + _CELLS_AHEAD)
                stop = next((each for each in ahead if (holder, each) in self._cells), ahead.stop)
                old.append((holder, range(first, stop)))
        for holder, cells in old:
            holder.restore(cells)


_recent = _Recent()


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.sync_file_range.argtypes = [number, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    libc.mmap.argtypes, libc.mmap.restype = [address, size, number, number, number, ctypes.c_long], address
    libc.mincore.argtypes, libc.munmap.argtypes = [address, size, address], [address, size]
    return libc


def _cached_pages(descriptor: int, offset: int, length: int) -> bytes:
    """Gives 1 or 0 for each page, or nothing if the system will not say. The mapping is never touched, so a file
    that shrinks does no harm."""
    libc, pages = _libc(), ctypes.create_string_buffer(-(-length // mmap.PAGESIZE))
    address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset)
    if address == ctypes.c_void_p(-1).value:
        return b""
    has_failed = libc.mincore(address, length, pages)
    libc.munmap(address, length)
    return b"" if has_failed else pages.raw.translate(_LOWEST_BIT)
