"""Every kind of conversion of a 4 GB Llama on tmpfs, beside `cp -r`: `python -m benchmarks.table`.

It takes a few minutes on two cores, and 13 GB of memory. Each round runs every command once, so that a slow
spell of the machine hits all alike, and the shortest time counts.
"""

import argparse
import shutil
from pathlib import Path

from benchmarks.measure import RELOOM, REPEATS, Cost, gigabytes, measure, scratch
from benchmarks.release import LLAMA, write_adapter
from benchmarks.synthetic import as_block_fp8, hf_shapes, write_hf

# Each row has its source, its flags and its target. `ranks` is what the row before it wrote.
ROWS = {
    "`hf` to `hf`": ("hf", "", None),
    "`--quantize fp8`": ("hf", "--quantize fp8", 1.3),
    "`--quantize fp8-row`": ("hf", "--quantize fp8-row", 1.3),
    "`--quantize int4`": ("hf", "--quantize int4", 1.3),
    "`--quantize nvfp4`": ("hf", "--quantize nvfp4", 1.3),
    "Dequantising FP8": ("fp8", "", 1.3),
    "Merging an adapter of rank 16": ("adapter", "--base {hf}", 1.8),
    "Transposing, as `--to paddle` does": ("hf", "--to paddle", 1.3),
    "`--dtype fp16`": ("hf", "--dtype fp16", 1.3),
    "`--to megatron --check`": ("hf", "--to megatron --check", 1.6),
    "To per-rank files, TP 2 and PP 2": ("hf", "--to megatron-legacy --tp 2 --pp 2", 1.0),
    "From those back to one `hf` file": ("ranks", "", 1.0),
}
COPY = "`cp -r`"


def one_round(folder: Path) -> dict[str, Cost]:
    out, ranks = folder / "out", folder / "ranks"
    costs = {COPY: measure(["cp", "-r", folder / "hf", out], out, 1)}
    for name, (source, flags, _) in ROWS.items():
        if source == "ranks":
            out.rename(ranks)
        words = [word.format(hf=folder / "hf") for word in flags.split()]
        costs[name] = measure([RELOOM, "convert", folder / source, out, *words], out, 1)
    shutil.rmtree(ranks)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=REPEATS)
    parser.add_argument("--layers", type=int, default=LLAMA["num_hidden_layers"])
    arguments = parser.parse_args()
    config = LLAMA | {"num_hidden_layers": arguments.layers}
    with scratch() as folder:
        size = gigabytes(write_hf(folder / "hf", config, shapes := hf_shapes(config)))
        write_hf(folder / "fp8", *as_block_fp8(config, shapes))
        write_adapter(folder / "adapter", shapes)
        rounds = [one_round(folder) for _ in range(arguments.rounds)]
    print(f"A Llama of {size:.1f} GB in bfloat16\n")
    print("| Conversion | Seconds | x `cp -r` | Target | Peak MB |\n|---|---|---|---|---|")
    seconds = {name: min(costs[name].seconds for costs in rounds) for name in rounds[0]}
    for name, own in seconds.items():
        target, memory = ROWS.get(name, [None])[-1], max(costs[name].megabytes for costs in rounds)
        print(f"| {name} | {own:.2f} | {own / seconds[COPY]:.2f} | {target or ''} | {memory:.0f} |")


if __name__ == "__main__":
    main()
