"""Times sentence-transformers from text to result: fused, beside its torch, onnx and openvino back ends.

python -m benchmarks.fuse.sentences
"""

import os
import sys

from benchmarks.fuse import texts
from benchmarks.fuse.workers import (
    exports_of,
    milliseconds,
    print_table,
    python_of,
    serve,
    shortest_times,
    started,
    timed,
)

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WORKLOADS = ["`encode`, 128 passages", "`encode`, one query", "Cross-encoder, 64 pairs"]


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


def show(seconds=6):
    pythons = dict.fromkeys(["torch", "reloom"], sys.executable)
    if python_of("backends").exists():
        pythons |= dict.fromkeys(["onnx", "openvino"], python_of("backends"))
    commands = {
        backend: [python, "benchmarks.fuse.sentences", backend] for backend, python in pythons.items()
    }
    with started(commands, {"AS_WORKER": "1"}) as workers:
        times = [shortest_times(workers, number, seconds) for number in range(len(WORKLOADS))]
    rows = (
        [workload, *map(milliseconds, own.values())] for workload, own in zip(WORKLOADS, times, strict=True)
    )
    print_table(["Work", *("Fused" if each == "reloom" else f"`{each}`" for each in workers)], rows)


if __name__ == "__main__":
    serve(start) if "AS_WORKER" in os.environ else show()
