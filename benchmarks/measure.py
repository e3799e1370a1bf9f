"""Times whole processes, and prints them beside their peers as a Markdown table."""

import compileall
import mmap
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

RELOOM = Path(sys.executable).with_name("reloom")
REPEATS = int(os.environ.get("REPEATS", 3))
# As pip does for an ordinary install; an editable one may have no bytecode.
compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)

# A child's peak memory starts at its parent's, so each command is started from a bare interpreter.
_LAUNCHER = """
import os, subprocess, sys, time
started = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6)
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float  # peak resident memory


@contextmanager
def scratch(within: Path | str = "/dev/shm") -> Iterator[Path]:
    """A folder, by default on tmpfs, so that no disk is measured."""
    with tempfile.TemporaryDirectory(dir=within) as folder:
        yield Path(folder)


def measure(
    command: Sequence[object],
    output: Path | None = None,
    repeats: int | None = None,
    cold: Path | None = None,
) -> Cost:
    """The shortest time and largest memory. `output` is removed before each run, and left after the last.

    The files in `cold` are dropped from the page cache before each run.
    """
    costs = []
    for _ in range(repeats or REPEATS):
        if output:
            written = gigabytes(output) if costs else 0
            shutil.rmtree(output, ignore_errors=True)
            if cold:
                evict(cold)
            _warm_memory(int(written * (2.2e9 if cold else 1.2e9)) or 5 << 30)
        done = subprocess.run(
            [sys.executable, "-SIc", _LAUNCHER, *map(str, command)], capture_output=True, text=True
        )
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stderr}")
        costs.append(Cost(*map(float, done.stdout.split())))
    return Cost(min(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def evict(folder: Path) -> None:
    subprocess.run(["sync", "--file-system", folder], check=True)  # only clean pages can be dropped
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _warm_memory(size: int) -> None:
    """A virtual machine hands idle memory back to its host, and whoever next touches it is several times slower."""
    size = min(size, os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE * 9 // 10)
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1


def convert(
    source: Path, output: Path, *flags: object, repeats: int | None = None, cold: bool = False
) -> Cost:
    """`cold` reads from the disk. reloom always flushes what it writes."""
    return measure([RELOOM, "convert", source, output, *flags], output, repeats, source if cold else None)


def copy(source: Path, cold: bool = False) -> Cost:
    """`cp -r`. `cold` reads from the disk, and flushes the copy to it."""
    output = source.with_name("copy")
    if cold:
        script = 'cp -r "$0" "$1" && find "$1" -exec sync {} +'
        cost = measure(["sh", "-c", script, source, output], output, cold=source)
    else:
        cost = measure(["cp", "-r", source, output], output)
    shutil.rmtree(output)
    return cost


def gigabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e9


def processor() -> str:
    """A virtual machine may state only a brand, and then the family and model tell the generation."""
    facts = dict(
        re.findall(r"^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    )
    numbers = f" (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else ""
    return f"{len(os.sched_getaffinity(0))} cores of {facts.get('model name', platform.machine())}{numbers}"


def heading(title: str) -> None:
    print(f"\n{title}\n\n| Command | Seconds | x `cp -r` | Peak MB |\n|---|---|---|---|")


def row(name: str, cost: Cost, copying: Cost) -> None:
    print(
        f"| {name} | {cost.seconds:.2f} | {cost.seconds / copying.seconds:.2f} | {cost.megabytes:.0f} |",
        flush=True,
    )
