"""Converts on storage that is slow to answer, as a parallel file system is: `python -m benchmarks.latency [MS]...`.

The files lie on tmpfs. Each read of the source, and each write of up to 1 MB, first waits so many milliseconds.
"""

import sys

from benchmarks.measure import gigabytes, measure, scratch
from benchmarks.megatron import LLAMA, SHARDING
from benchmarks.synthetic import hf_shapes, write_hf

DELAYED = """
import sys, time
from reloom.cli.main import main
from reloom.publish.jobs import Job
from reloom.storage.local import LocalFiles

seconds, read_ranges, blocks = float(sys.argv.pop(1)) / 1000, LocalFiles.read_ranges, Job.blocks

def late(things):
    for thing in things:
        time.sleep(seconds)
        yield thing

LocalFiles.read_ranges = lambda files, path, ranges: read_ranges(files, path, late(ranges))
Job.blocks = lambda job, sums, copy=None: late(blocks(job, sums))
main()
"""


def main(*delays: str) -> None:
    with scratch() as folder:
        source, out = write_hf(folder / "hf", LLAMA, hf_shapes(LLAMA)), folder / "out"
        print(f"Llama, {gigabytes(source):.2f} GB, hf to megatron\n")
        print("| Latency, ms | Workers | Seconds | Peak MB |\n|---|---|---|---|")
        for delay in delays or ("1", "5"):
            for workers in (["--workers", 4], [], ["--workers", 16]):
                command = ["convert", source, out, "--to", "megatron", *SHARDING, *workers]
                cost = measure([sys.executable, "-c", DELAYED, delay, *command], out)
                count = workers[-1] if workers else "default"
                print(f"| {delay} | {count} | {cost.seconds:.2f} | {cost.megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
