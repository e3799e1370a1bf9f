"""Streams a live Megatron model of 1 GB at TP 2, beside a bare all-gather and Megatron-Bridge's export.

It runs on gloo, in the environment that `scripts/test-frameworks bridge` installs.
"""

import re
import time
from collections import deque
from pathlib import Path

import torch
from torch import distributed

import reloom

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "dtype": "bfloat16",
}
BUCKETS = (64_000_000, 256_000_000)
REPEATS = 5


def counter(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self", file).read_text())[0])


def cost(call) -> tuple[float, float]:
    """Seconds until every rank is done, and the megabytes that this one needed beyond what it had."""
    distributed.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, started = counter("status", "VmRSS"), time.perf_counter()
    call()
    distributed.barrier()
    return time.perf_counter() - started, (counter("status", "VmHWM") - resident) * 1024 / 1e6


def on_each_rank(source: Path) -> dict:
    from megatron.bridge import AutoBridge

    from tests.frameworks.bridge.harness import jobs

    sizes = {"tensor_model_parallel_size": 2}
    jobs._create_groups(**sizes)
    bridge = AutoBridge.from_hf_pretrained(source)
    provider = bridge.to_megatron_provider(load_weights=False)
    for name, value in (sizes | jobs.UNFUSED | {"perform_initialization": False}).items():
        setattr(provider, name, value)
    provider.finalize()
    chunks = provider.provide_distributed_model(wrap_with_ddp=False)
    own = {name: value.nbytes for name, value in chunks[0].named_parameters()}

    reloom.load_into(chunks, source)  # which also imports all that it needs
    read = counter("io", "rchar")
    reloom.load_into(chunks, source)
    read = counter("io", "rchar") - read
    columns = sum(size for name, size in own.items() if name.endswith(("proj.weight", "fc2.weight")))

    flat = torch.cat([value.data.flatten() for value in chunks[0].parameters()]).view(torch.uint8)

    def all_gather(size):
        for part in flat.split(size // 2):
            distributed.all_gather_into_tensor(part.new_empty(2 * len(part)), part)

    calls = {}
    for size in BUCKETS:
        calls["bare all-gather", size] = lambda size=size: all_gather(size)
        calls["`reloom.stream`", size] = lambda size=size: deque(
            reloom.stream(chunks, config=source, bucket_size=size), maxlen=0
        )
    calls["Bridge's `export_hf_weights`", 0] = lambda: deque(
        bridge.export_hf_weights(chunks, show_progress=False), maxlen=0
    )
    rounds = [{key: cost(call) for key, call in calls.items()} for _ in range(REPEATS)]
    costs = {key: (min(r[key][0] for r in rounds), max(r[key][1] for r in rounds)) for key in calls}
    return {"costs": costs, "own": sum(own.values()), "columns": columns, "read": read}


def main() -> None:
    from benchmarks.measure import gigabytes, scratch
    from benchmarks.synthetic import hf_shapes, write_hf
    from tests.frameworks.bridge.judge import bridge_calls

    with scratch() as folder:
        source = write_hf(folder / "hf", CONFIG, hf_shapes(CONFIG))
        print(f"A Llama of {gigabytes(source):.2f} GB at TP 2\n")
        found = bridge_calls("benchmarks.live:on_each_rank", 2, source=source)[0]
    print("| Call | Bucket MB | Seconds | x all-gather | Extra MB |\n|---|---|---|---|---|")
    for (name, size), (seconds, megabytes) in found["costs"].items():
        bare, _ = found["costs"]["bare all-gather", size or BUCKETS[-1]]
        print(f"| {name} | {size // 10**6 or ''} | {seconds:.2f} | {seconds / bare:.2f} | {megabytes:.0f} |")
    own, columns, read = found["own"], found["columns"], found["read"]
    print(f"\nFilling read {read / 1e6:.0f} MB for a rank's {own / 1e6:.0f} MB.")
    rows = (read - 2 * columns) / (own - columns)
    print(f"Its {columns / 1e6:.0f} MB of column cuts are read whole, and the rest {rows:.3f} times.")


if __name__ == "__main__":
    main()
