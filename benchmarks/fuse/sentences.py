"""Times sentence-transformers from text to result: fused, beside its torch, onnx and openvino back ends.

python -m benchmarks.fuse.sentences
"""

import argparse
import os
import sys

import numpy as np

from benchmarks.fuse import texts
from benchmarks.fuse.workers import exports_of, python_of, serve, started, take_turns, timed

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WORKLOADS = ["encode 128 passages", "encode one query", "rerank 64 pairs"]


def load(kind, name, backend):
    if backend in ("torch", "reloom"):
        return kind(name, device="cpu")
    # OpenVINO would otherwise pick bfloat16.
    options = {"ov_config": {"INFERENCE_PRECISION_HINT": "f32"}} if backend == "openvino" else {}
    folder = exports_of(name) / f"sentence-transformers-{backend}"
    if not folder.exists():
        kind(name, device="cpu").save_pretrained(str(folder))
    return kind(str(folder), device="cpu", backend=backend, model_kwargs=options)


def start(backend):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    embedder, reranker = load(SentenceTransformer, EMBEDDER, backend), load(CrossEncoder, RERANKER, backend)
    if backend == "reloom":
        from reloom import fuse

        fuse(embedder), fuse(reranker)
    passages, queries = texts.passages(128), texts.queries(16)
    calls = [
        (embedder.encode, [passages]),
        (embedder.encode, queries),
        (reranker.predict, [[(queries[0], each) for each in passages[:64]]]),
    ]
    return lambda workload: [timed(calls[workload][0], each)[0] for each in calls[workload][1]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=4)
    rounds = parser.parse_args().rounds
    pythons = dict.fromkeys(["torch", "reloom"], sys.executable)
    if python_of("backends").exists():
        pythons |= dict.fromkeys(["onnx", "openvino"], python_of("backends"))
    commands = {
        backend: [python, "benchmarks.fuse.sentences", backend] for backend, python in pythons.items()
    }
    with started(commands, {"AS_WORKER": "1"}) as workers:
        print(f"{'ms, float32':24}" + "".join(f"{backend:>10}" for backend in workers), flush=True)
        for number, workload in enumerate(WORKLOADS):
            turns = [take_turns(workers, number) for _ in range(rounds)]
            seconds = [np.min([turn[backend] for turn in turns], axis=0).mean() for backend in workers]
            print(f"{workload:24}" + "".join(f"{each * 1e3:10.1f}" for each in seconds), flush=True)


if __name__ == "__main__":
    serve(start) if "AS_WORKER" in os.environ else main()
