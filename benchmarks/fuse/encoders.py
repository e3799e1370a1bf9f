"""Times a fused BERT-type encoder beside stock SDPA and other engines, in one run.

    python -m benchmarks.fuse.encoders google-bert/bert-base-uncased [--precision int8] [--avx2] [--chart CPU]

Engines take turns on the same batches, and each call counts with its shortest time. benchmarks/fuse/install-peers
makes the peers' environment; without it only the engines that need none run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from transformers import AutoConfig

from benchmarks import chart
from benchmarks.fuse.workers import exports_of, python_of, started, take_turns

OWN = ["sdpa", "reloom", "reloom_default", "reloom_torch", "sorted_sdpa"]
PEERS = ["onnxruntime", "openvino", "ctranslate2", "bettertransformer"]
USUAL = {
    "float32": ["reloom", "reloom_default", "onnxruntime", "openvino", "ctranslate2"],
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
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "ctranslate2": "CTranslate2",
    "reloom_default": "reloom.fuse",
    "reloom": "reloom.fuse, skipping padding",
}


def batch(random, lengths):
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return np.stack([random.integers(1000, 30000, mask.shape) * mask, mask])


def peak_flops(scratch, threads, avx2):
    program, target = scratch / "peak", ["-mavx2", "-mfma"] if avx2 else ["-march=native"]
    subprocess.run(
        ["cc", "-O2", "-fopenmp", *target, Path(__file__).with_name("peak.c"), "-o", program], check=True
    )
    return float(subprocess.check_output([program], env={"OMP_NUM_THREADS": str(threads)})) * 1e9


def flops(config, lengths):
    """Of the products on real tokens."""
    width = config.hidden_size
    per_token = 8 * width**2 + 4 * width * config.intermediate_size
    return config.num_hidden_layers * sum(length * (per_token + 4 * length * width) for length in lengths)


def measure(model, options):
    """Prints, and returns, the seconds that each engine takes for a call of each workload."""
    absent = ["onnxruntime"] * options.avx2 + PEERS * (not python_of("engines").exists())
    engines = options.engines or ["sdpa", *(each for each in USUAL[options.precision] if each not in absent)]
    arguments = model, options.precision, options.threads, exports_of(model)
    commands = {
        engine: [
            python_of("engines") if engine in PEERS else sys.executable,
            "benchmarks.fuse.engines",
            engine,
            *arguments,
        ]
        for engine in engines
    }

    with tempfile.TemporaryDirectory() as folder, started(commands, AVX2 if options.avx2 else {}) as workers:
        scratch, config = Path(folder), AutoConfig.from_pretrained(model)
        print(f"{model}, {options.precision}, {options.threads} threads", flush=True)
        peak, times = 0, {}
        for workload in options.workloads:
            random = np.random.default_rng(0)
            calls = WORKLOADS[workload](random)
            np.savez(path := scratch / "batches.npz", *(batch(random, lengths) for lengths in calls))
            count = options.rounds * (3 if len(calls) > 1 else 1)  # Short calls are cheap, and noisier.
            rounds = [take_turns(workers, str(path)) for _ in range(count)]
            seconds = {engine: np.min([each[engine] for each in rounds], axis=0).mean() for engine in engines}
            times[workload] = seconds
            peak = max(peak, peak_flops(scratch, options.threads, options.avx2))
            work = np.mean([flops(config, lengths) for lengths in calls])
            heading = f"{workload:18}{'ms':>9}{'x ' + engines[0]:>10}{'of peak':>9}{'max error':>11}"
            print(f"\n{heading}   float32 peak: {peak / 1e9:.0f} GFLOP/s")
            outputs = {engine: np.load(scratch / f"{engine}.npy") for engine in engines}
            for engine, own in seconds.items():
                gain, error = seconds[engines[0]] / own, np.abs(outputs[engine] - outputs[engines[0]]).max()
                print(
                    f"{engine:18}{own * 1e3:9.2f}{gain:10.2f}{work / own / peak:9.0%}{error:11.0e}",
                    flush=True,
                )
    return times


def draw(times, options):
    groups = {
        f"{model.split('/')[-1]}: {words}": {
            label: (seconds, f"{seconds * 1e3:,.{int(seconds < 0.1)}f} ms")
            for engine, label in CHARTED_ENGINES.items()
            if (seconds := times[model][workload].get(engine))
        }
        for model in times
        for workload, words in CHARTED_WORKLOADS.items()
        if workload in times[model]
    }
    title = f"Time for one call in {options.precision}, on {options.threads} cores of {options.chart}"
    chart.draw("fuse-speed", title, groups)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--precision", choices=USUAL, default="float32", help="stock SDPA stays in float32")
    parser.add_argument("--avx2", action="store_true", help="limit every engine to AVX2")
    parser.add_argument("--engines", nargs="+", choices=OWN + PEERS)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--chart", metavar="CPU", help="draw docs/fuse-speed.svg, with this name for the CPU")
    options = parser.parse_args()
    times = {model: measure(model, options) for model in options.models}
    if options.chart:
        draw(times, options)


if __name__ == "__main__":
    main()
