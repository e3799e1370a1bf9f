"""Measures the memory that fusing a BERT-type encoder adds, and that it stops growing. Needs glibc.

python -m benchmarks.fuse.memory google-bert/bert-base-uncased
"""

import argparse
import ctypes
import gc
from pathlib import Path

import torch

from benchmarks.fuse.engines import load
from reloom import fuse, unfuse


def megabytes():
    """Resident memory that no file backs, without the allocator's free blocks."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024 / 1e6


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--precision", choices=["bf16", "int8"])
    options = parser.parse_args()
    model = load(options.model)
    ids = torch.ones(1, 16, dtype=torch.long)
    model(ids)
    start = megabytes()

    def show(stage):
        print(f"{stage:42}{megabytes() - start:+6.0f} MB", flush=True)

    def run_with(token_counts):
        for tokens in token_counts:  # layers share their kernels, so one will do
            model.encoder.layer[0](torch.zeros(tokens, 1, model.config.hidden_size))

    linears = sum(each.weight.nbytes for each in model.modules() if isinstance(each, torch.nn.Linear))
    print(f"{'linear weights':42}{linears / 1e6:6.0f} MB")
    fuse(model, precision=options.precision)
    show("fused")
    model(ids)
    show("after the first call")
    run_with([*range(1, 100), *range(101, 4096, 499)])
    show("after 108 other token counts")
    unfuse(model)
    show("unfused")


if __name__ == "__main__":
    main()
