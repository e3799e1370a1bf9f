"""Prints the manual's figures for `fuse` as Markdown, and draws docs/fuse-speed.svg: `python -m benchmarks.fuse`.

It needs benchmarks/fuse/install-peers. The first run also exports the models for the peers, into build/fuse.
"""

import os
import sys

from benchmarks.fuse import encoders, models, sentences
from benchmarks.fuse.workers import python_of
from benchmarks.measure import processor
from reloom.kernels.choice import library_for

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"]


def main():
    if not all(python_of(each).exists() for each in ("encoders", "backends")):
        sys.exit("Run benchmarks/fuse/install-peers first.")
    library, threads = library_for(None), len(os.sched_getaffinity(0))
    precisions = [each for each in encoders.USUAL if each != "bf16" or library.has_fast_bfloat16]
    times = encoders.measure(MODELS, precisions, threads, seconds=6)
    print(f"Encoders, in ms for a call, with reloom's `{library.name}` kernels:\n")
    encoders.show(times)
    encoders.draw(times["float32"], processor())
    peak = encoders.peak_flops(threads)
    shares = " and ".join(
        f"{encoders.flops(each, [128] * 8) / times['float32'][each, '8x128']['reloom'] / peak:.0%}"
        for each in MODELS
    )
    print(
        f"At 8 x 128 in float32, reloom reaches {shares} of the cores' measured peak of {peak / 1e9:.0f} GFLOP/s.\n"
    )
    print("sentence-transformers from text to result, in ms, with MiniLM in float32:\n")
    sentences.show()
    print("Greedy generation of 32 tokens after a prompt of 32, in ms, in float32:\n")
    models.show(["gpt2"], rounds=2)


if __name__ == "__main__":
    main()
