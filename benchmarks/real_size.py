"""Takes an 8B Llama through Megatron, FP8 and GGUF with `--check`, in 1 GB that counts the page cache.

    python -m benchmarks.real_size FOLDER [CASE]...

Each conversion is killed on the way and resumed. FOLDER must be on a disk with 33 GB free. The limit is a new
cgroup within this process's own, or within --cgroup. If none can be made, the run has no limit, and says so.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gguf import write_tokenizer
from benchmarks.measure import RELOOM, evict, gigabytes, processor, scratch
from benchmarks.release import LLAMA
from benchmarks.synthetic import hf_shapes, write_hf

LLAMA_8B = LLAMA | {
    "vocab_size": 128_256,
    "num_hidden_layers": 32,
    "rope_theta": 500_000.0,
    "eos_token_id": 0,
}
CASES = {
    "megatron": "--to megatron",
    "ranks": "--to megatron-legacy --tp 8 --pp 2",
    "fp8": "--quantize fp8",
    "gguf": "--to gguf --quantize q8_0",
}
LIMIT_BYTES = 10**9
KILLED_AT = 0.4  # of the output
_JOINING = 'echo $$ > "$0/cgroup.procs" && exec "$@"'


@dataclass
class Usage:
    """The cache is sampled. It includes what the killed run left, which the resumed one takes for another's."""

    seconds: float = 0.0
    resident: int = 0
    cached: int = 0


@contextmanager
def limited(parent: Path | None) -> Iterator[Path | None]:
    own = Path("/proc/self/cgroup").read_text()
    first, second = re.search(r":memory:/(.*)", own), re.search(r"^0::/(.*)", own, re.M)
    parent = parent or Path("/sys/fs/cgroup", f"memory/{first[1]}" if first else second[1] if second else "")
    group = parent / f"reloom-{os.getpid()}"
    try:
        try:
            group.mkdir()
            (group / ("memory.limit_in_bytes" if first else "memory.max")).write_text(str(LIMIT_BYTES))
        except OSError as error:
            print(f"There is no limit, since no cgroup can be made in {parent}: {error.strerror}.")
            yield None
        else:
            yield group
    finally:
        with suppress(OSError):
            group.rmdir()


def files_in(folder: Path) -> list[str]:
    return [os.path.join(top, name) for top, _, names in os.walk(folder) for name in names]


def cached_bytes(folder: Path) -> int:
    """A file may go while this runs, and `fincore` then counts the others."""
    found = subprocess.run(["fincore", "-bno", "RES", *files_in(folder)], capture_output=True, text=True)
    return sum(map(int, found.stdout.split()))


def written_bytes(folder: Path) -> int:
    with suppress(FileNotFoundError):
        return sum(os.stat(file).st_blocks * 512 for file in files_in(folder))
    return 0


def run(command: list[object], out: Path, usage: Usage, killed_at: float | None = None) -> None:
    began = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    try:
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            usage.cached = max(usage.cached, cached_bytes(out.parents[1]))
            if killed_at and written_bytes(out.parent) >= killed_at:
                os.kill(child.pid, signal.SIGKILL)
            time.sleep(0.25)
    except BaseException:
        child.kill()
        child.wait()
        raise
    child.returncode = os.waitstatus_to_exitcode(ended[1])
    if child.returncode != (-signal.SIGKILL if killed_at else 0) or out.exists() == bool(killed_at):
        raise SystemExit(f"{command} ended with {child.returncode}.")
    if killed_at and written_bytes(out.parent) < killed_at:
        raise SystemExit(f"{command} was killed by another, perhaps for its memory.")
    usage.seconds += time.perf_counter() - began
    usage.resident = max(usage.resident, ended[2].ru_maxrss * 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--cgroup", type=Path, help="one in which this user may make another")
    arguments = parser.parse_args()
    with scratch(arguments.folder) as folder, limited(arguments.cgroup) as group:
        source, out = write_hf(folder / "hf", LLAMA_8B, hf_shapes(LLAMA_8B)), folder / "outputs" / "out"
        # In a child of its own, since a child's peak memory starts at its parent's.
        if not (writer := os.fork()):
            write_tokenizer(source)
            os._exit(0)
        os.waitpid(writer, 0)
        print(f"A Llama of {gigabytes(source):.1f} GB, on {processor()}\n")
        print(
            "| Flags, with `--check` | Output, GB | Seconds | Resident, MB | Page cache, MB |\n|---|---|---|---|---|"
        )
        for flags in (CASES[name] for name in arguments.cases or CASES):
            command = [str(RELOOM), "convert", source, out, *flags.split(), "--check"]
            plan = subprocess.run([*command, "--dry-run", "--json"], capture_output=True, check=True)
            size, usage = sum(json.loads(plan.stdout)["files"].values()), Usage()
            evict(source)
            command = ["sh", "-c", _JOINING, group, *command] if group else command
            run(command, out, usage, killed_at=KILLED_AT * size)
            run([*command, "--resume"], out, usage)
            memory = f"{usage.resident / 1e6:.0f} | {usage.cached / 1e6:.0f}"
            print(f"| `{flags}` | {size / 1e9:.1f} | {usage.seconds:.0f} | {memory} |", flush=True)
            shutil.rmtree(out.parent)


if __name__ == "__main__":
    main()
