"""Merges Llamas of 2 GB, beside reading them and writing one, and beside mergekit: `python -m benchmarks.merge`.

Targets: the mean of four takes at most 1.3 times the floor, in 200 MB, and less time than mergekit. It takes
mergekit from the environment that `scripts/test-frameworks mergekit` makes, and 13 GB of tmpfs.
"""

import argparse
import json
import resource
import shutil
import sys
from pathlib import Path

from benchmarks.measure import RELOOM, gigabytes, measure, scratch
from benchmarks.synthetic import hf_shapes, write_hf

ROOT = Path(__file__).parents[1]
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32000,
    "hidden_size": 2048,
}
LLAMA |= {
    "intermediate_size": 5632,
    "num_hidden_layers": 20,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
# This reads three sources, and copies the fourth.
FLOOR = 'out=$1 last=$2; shift 2; for each; do cat "$each"/* > /dev/null; done; cp -r "$last" "$out"'


def sources_in(folder, count, config):
    return [write_hf(folder / f"source-{n}", config, hf_shapes(config), seed=n) for n in range(count)]


def four(folder, others):
    sources, out = sources_in(folder, 4, LLAMA), folder / "out"
    models = [{"model": str(source), "parameters": {"weight": 1}} for source in sources]
    config = json.dumps({str(out): {"merge_method": "linear", "models": models}})
    peer = ["env", f"PYTHONPATH={ROOT}/.venvs/mergekit", "HF_HUB_OFFLINE=1", sys.executable]
    commands = {
        "Reading four and writing one": ["sh", "-c", FLOOR, "floor", out, *sources],
        "`reloom merge`": [RELOOM, "merge", *sources, out],
        "mergekit's `linear`": [*peer, ROOT / "tests/frameworks/mergekit/judge.py", config],
    }
    if others:
        commands["`--method slerp`, of two"] = [RELOOM, "merge", *sources[:2], out, "--method", "slerp"]
        for method in ("task-arithmetic", "dare", "ties"):
            flags = ["--method", method, "--base", sources[0]]
            commands[f"`--method {method}`, of three"] = [RELOOM, "merge", *sources[1:], out, *flags]
    print(
        f"\nFour sources of {gigabytes(sources[0]):.1f} GB\n\n| Command | Seconds | x the first | Peak MB |"
    )
    print("|---|---|---|---|")
    floor = None
    for number, (name, command) in enumerate(commands.items()):
        cost = measure(command, out, None if number < 2 else 1)
        floor = floor or cost.seconds
        print(
            f"| {name} | {cost.seconds:.2f} | {cost.seconds / floor:.2f} | {cost.megabytes:.0f} |", flush=True
        )
    shutil.rmtree(out)


def fifty(folder):
    sources = sources_in(folder, 50, LLAMA | {"num_hidden_layers": 1, "vocab_size": 4000})
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    cost = measure([RELOOM, "merge", *sources, folder / "out"], folder / "out", 1)
    size = gigabytes(sources[0]) * 1000
    print(
        f"\n50 sources of {size:.0f} MB, with at most 64 open files: {cost.seconds:.2f} s, {cost.megabytes:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="time the other methods too")
    others = parser.parse_args().all
    with scratch() as place:
        four(place, others)
    with scratch() as place:
        fifty(place)
