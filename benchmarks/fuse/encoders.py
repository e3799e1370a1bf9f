"""Times a fused BERT-type encoder beside stock SDPA and other engines, in one run.

    python -m benchmarks.fuse.encoders google-bert/bert-base-uncased [--precisions int8] [--avx2]

Engines take turns on the same batches, and each call counts with its shortest time. benchmarks/fuse/install-peers
makes the peers' environment; without it only the engines that need none run.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from transformers import AutoConfig

from benchmarks import chart
from benchmarks.fuse.workers import ask_all, milliseconds, print_table, python_of, shortest_times, started

OWN = {
    "sdpa": "Stock SDPA",
    "sorted_sdpa": "Stock SDPA, sorted by length",
    "reloom_torch": "reloom without its kernels",
    "reloom_default": "reloom, computing padding",
    "reloom": "reloom, skipping padding",
}
PEERS = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "ctranslate2": "CTranslate2",
    "bettertransformer": "BetterTransformer",
}
USUAL = {
    "float32": ["sdpa", "reloom_default", "reloom", "onnxruntime", "openvino", "ctranslate2"],
    "bf16": ["reloom", "openvino"],
    "int8": ["reloom", "onnxruntime", "openvino", "ctranslate2"],
}
# ONNX Runtime has no such switch.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
}
# The lengths of each call's sequences.
WORKLOADS = {
    "uneven": lambda random: [[128, *random.integers(4, 121, 31)]],
    "8x128": lambda random: [[128] * 8],
    "4x512": lambda random: [[512] * 4],
    "1x16": lambda random: [[16]] * 10,
    "1x8-64": lambda random: [[length] for length in random.permutation(range(8, 65, 5))],
}
CHARTED_WORKLOADS = {"uneven": "32 texts of uneven length", "1x16": "one query of 16 tokens"}
CHARTED_ENGINES = {
    "sdpa": "transformers",
    **PEERS,
    "reloom_default": "reloom.fuse",
    "reloom": "reloom.fuse, skipping padding",
}


def batch(random, lengths):
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return np.stack([random.integers(1000, 30000, mask.shape) * mask, mask])


def peak_flops(threads):
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.c"), Path(folder) / "peak"
        subprocess.run(["cc", "-O2", "-fopenmp", "-march=native", source, "-o", program], check=True)
        return float(subprocess.check_output([program], env={"OMP_NUM_THREADS": str(threads)})) * 1e9


def flops(model, lengths):
    """Counts the products on real tokens."""
    config = AutoConfig.from_pretrained(model)
    width = config.hidden_size
    per_token = 8 * width**2 + 4 * width * config.intermediate_size
    return config.num_hidden_layers * sum(length * (per_token + 4 * length * width) for length in lengths)


def measure(models, precisions, threads, seconds, engines=None, workloads=WORKLOADS, avx2=False):
    """Gives the seconds that a call takes, by precision, then by model and workload, and then by engine."""
    absent = ["onnxruntime"] * avx2 + ([] if python_of("encoders").exists() else list(PEERS))
    parts = {
        each: [engine for engine in engines or USUAL[each] if engine not in absent] for each in precisions
    }
    commands = {
        engine: [
            python_of("encoders") if engine in PEERS else sys.executable,
            "benchmarks.fuse.engines",
            engine,
            threads,
        ]
        for part in parts.values()
        for engine in part
    }
    times = {precision: {} for precision in precisions}
    with tempfile.TemporaryDirectory() as folder, started(commands, AVX2 if avx2 else {}) as everyone:
        for (precision, part), model in itertools.product(parts.items(), models):
            workers = {engine: everyone[engine] for engine in part}
            ask_all(workers, [model, precision])
            for workload in workloads:
                times[precision][model, workload] = race(workers, workload, Path(folder), seconds, precision)
    return times


def race(workers, workload, scratch, seconds, precision):
    if workload != "uneven" and "reloom" in workers:  # Without padding the two run the same code.
        workers = {engine: each for engine, each in workers.items() if engine != "reloom_default"}
    random = np.random.default_rng(0)
    np.savez(
        path := scratch / "batches.npz", *(batch(random, lengths) for lengths in WORKLOADS[workload](random))
    )
    times = shortest_times(workers, str(path), seconds)
    outputs = {engine: np.load(scratch / f"{engine}.npy") for engine in workers}
    wanted = next(iter(outputs.values()))
    for engine, found in outputs.items():
        # A time counts only if the engine computes the same model.
        error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
        if precision == "float32" and not error < 1e-2:
            sys.exit(f"{engine} differs from {next(iter(outputs))} by {error:.1%} on {workload}")
    return times


def short_name(model):
    return re.sub(r"^all-|-L6-v2$|-uncased$", "", model.split("/")[-1])


def show(times):
    columns, rows = list(next(iter(times.values()))), []
    for precision, part in times.items():
        rows.append([f"**{precision}**", *[""] * len(columns)])
        results = [part[column] for column in columns]
        for engine, label in (OWN | PEERS).items():
            if any(engine in each for each in results):
                rows.append(
                    [label, *(milliseconds(each[engine]) if engine in each else "" for each in results)]
                )
        if "reloom" in results[0] and results[0].keys() & PEERS.keys():
            best = [min(each[peer] for peer in PEERS if peer in each) / each["reloom"] for each in results]
            rows.append(["Skipping, over the best peer", *(f"{each:.2f}x" for each in best)])
    names = [
        f"{short_name(model) if workload == columns[0][1] else ''} {workload.replace('x', ' x ')}".strip()
        for model, workload in columns
    ]
    print_table(["Engine", *names], rows)


def draw(times, processor):
    """`times` are those of float32."""
    groups = {
        f"{model.split('/')[-1]}: {CHARTED_WORKLOADS[workload]}": {
            label if workload == "uneven" else label.split(",")[0]: (
                own[engine],
                f"{milliseconds(own[engine])} ms",
            )
            for engine, label in CHARTED_ENGINES.items()
            if engine in own
        }
        for (model, workload), own in times.items()
        if workload in CHARTED_WORKLOADS
    }
    chart.draw("fuse-speed", f"Time for one call in float32, on {processor}", groups)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--precisions", nargs="+", choices=USUAL, default=["float32"])
    parser.add_argument("--avx2", action="store_true", help="limit every engine to AVX2")
    parser.add_argument("--engines", nargs="+", choices=OWN | PEERS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=8, help="the least time for each column")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    show(measure(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
