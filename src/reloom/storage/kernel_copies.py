"""Copies between files by the kernel, which shares blocks (XFS, btrfs) or asks a file server where it can.

Where it can do neither it copies through the page cache, and on ext4 that is slower than reading and writing.
No call tells which will happen, but the processor time that it took does.
"""

import os
import time
from contextlib import suppress

_TRIAL_BYTES = 64 << 20
_SECONDS_TO_MOVE_A_BYTE = 0.15e-9  # copying takes several times this, and sharing a small part of it


class KernelCopies:
    def __init__(self) -> None:
        # Bytes and seconds so far, by the two devices and by whether the blocks line up.
        self._costs: dict[tuple[int, int, bool], tuple[int, float]] = {}

    def copy(self, source: int, offset: int, length: int, target: int, at: int) -> int:
        """Tells how many of the bytes it copied, from the first on."""
        done = 0
        with suppress(OSError):
            status = os.fstat(target)
            block = getattr(status, "st_blksize", 0) or 1
            route = os.fstat(source).st_dev, status.st_dev, (offset - at) % block == 0
            if not hasattr(os, "copy_file_range") or self._is_slow(route):
                return 0
            began = time.thread_time()
            for stop in (min(-at % block, length), length):  # only a copy that starts with a block shares any
                while done < stop:
                    if not (
                        count := os.copy_file_range(source, target, stop - done, offset + done, at + done)
                    ):
                        return done
                    done += count
            copied, seconds = self._costs.get(route, (0, 0.0))
            self._costs[route] = copied + done, seconds + time.thread_time() - began
        return done

    def _is_slow(self, route: tuple[int, int, bool]) -> bool:
        copied, seconds = self._costs.get(route, (0, 0.0))
        return copied >= _TRIAL_BYTES and seconds > copied * _SECONDS_TO_MOVE_A_BYTE
