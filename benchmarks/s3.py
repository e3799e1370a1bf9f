"""S3 to S3 beside a plain fsspec copy, through one SeaweedFS on loopback.

First: tests/frameworks/cluster/install "$PWD/.venvs/cluster"
"""

import statistics
import sys

from benchmarks.measure import RELOOM, REPEATS, gigabytes, measure, scratch
from benchmarks.s3_server import BUCKET, s3_server
from benchmarks.synthetic import hf_shapes, write_hf

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 16_000,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SOURCE, OUTPUT = f"s3://{BUCKET}/model", "s3://output/model"

_STREAMED = """
import fsspec, shutil, sys
files = fsspec.filesystem("s3")
for path in files.find(sys.argv[1]):
    with files.open(path) as source, files.open(sys.argv[2] + path[path.rindex("/"):], "wb") as copy:
        shutil.copyfileobj(source, copy, 16 << 20)
"""


def main() -> None:
    convert = [RELOOM, "convert", SOURCE, OUTPUT]
    commands = {
        "fsspec: open, `copyfileobj`": [sys.executable, "-c", _STREAMED, SOURCE, OUTPUT],
    }
    for flags in ("hf", "megatron", "megatron-legacy --tp 8"):
        commands[f"`--to {flags}`"] = [*convert, "--to", *flags.split()]
    with scratch() as folder, s3_server(folder) as server:
        import s3fs

        files = s3fs.S3FileSystem(use_listings_cache=False)
        model = write_hf(folder / "model", LLAMA, hf_shapes(LLAMA))
        files.put(f"{model}/", SOURCE, recursive=True)
        size = gigabytes(model)
        print(f"A Llama of {size:.1f} GB in bf16, S3 to S3\n")
        print("| Command | Seconds | x the first | Peak MB | Bytes read / needed |\n|---|---|---|---|---|")
        first = None
        for name, command in commands.items():
            costs, sent = [], server.bytes_sent()
            for _ in range(REPEATS):
                files.mkdir("output")
                costs.append(measure(command, repeats=1))
                files.call_s3("delete_bucket", Bucket="output")  # SeaweedFS frees its memory only so
            seconds = statistics.median(cost.seconds for cost in costs)
            first, read = first or seconds, (server.bytes_sent() - sent) / REPEATS / 1e9 / size
            memory = max(cost.megabytes for cost in costs)
            print(
                f"| {name} | {seconds:.1f} | {seconds / first:.2f} | {memory:.0f} | {read:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
