"""Hugging Face to and from Megatron, beside `cp -r` and a script that loads everything.

python -m benchmarks.megatron [llama tenth cast gpt2 moe fp8 start] [--disk FOLDER]

The table `llama` draws docs/convert-speed.svg.
"""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.measure import RELOOM, convert, copy, gigabytes, heading, measure, row, scratch
from benchmarks.synthetic import as_block_fp8, hf_shapes, write_hf

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 12,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
}
TENTH = LLAMA | {
    "vocab_size": 32_000,
    "hidden_size": 1152,
    "intermediate_size": 2560,
    "num_hidden_layers": 10,
}
GPT2 = {"model_type": "gpt2", "vocab_size": 50_257, "n_embd": 2048, "n_head": 16, "n_layer": 38}
MOE = LLAMA | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 76,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
SHARDING = ("--tp", 2, "--pp", 2)


def there_and_back(folder, title, config, *flags, with_script=False):
    source, run, back = write_hf(folder / "hf", config, hf_shapes(config)), folder / "run", folder / "back"
    size = gigabytes(source)
    heading(f"{title}, {size:.2f} GB, {' '.join(map(str, flags))}")
    copying = copy(source)
    row("`cp -r`", copying, copying)
    row("hf to megatron", convert(source, run, "--to", "megatron", *flags), copying)
    legacy = convert(source, folder / "ranks", "--to", "megatron-legacy", *flags)
    row("hf to megatron-legacy", legacy, copying)
    row("megatron-legacy to hf (one file)", convert(folder / "ranks", back), copying)
    shutil.rmtree(folder / "ranks")
    row("megatron to hf (one file)", convert(run, back), copying)
    shutil.rmtree(back)
    if with_script:
        script = measure([sys.executable, Path(__file__).with_name("plain_torch.py"), source, run], run)
        row("torch script", script, copying)
        chart(
            size,
            {"reloom convert": legacy, "cp -r, which converts nothing": copying, "A torch script": script},
        )


def chart(size, costs):
    draw(
        "convert-speed",
        f"A Llama of {size:.0f} GB from Hugging Face to Megatron's ranks, on 2 cores and tmpfs",
        {
            "Time": {name: (cost.seconds, f"{cost.seconds:.1f} s") for name, cost in costs.items()},
            "Peak memory": {
                name: (cost.megabytes, f"{cost.megabytes:,.0f} MB") for name, cost in costs.items()
            },
        },
    )


def on_disk(folder):
    source, run, out = write_hf(folder / "hf", LLAMA, hf_shapes(LLAMA)), folder / "run", folder / "out"
    heading(f"Llama, {gigabytes(source):.2f} GB, from a cold cache to the disk")
    copying = copy(source, cold=True)
    row("`cp -r` and `sync`", copying, copying)
    row("hf to hf", convert(source, out, cold=True), copying)
    shutil.rmtree(out)
    row("hf to megatron", convert(source, run, "--to", "megatron", *SHARDING, cold=True), copying)
    row("megatron to hf (one file)", convert(run, source, cold=True), copying)


def casts(folder):
    source, out = write_hf(folder / "hf", LLAMA, hf_shapes(LLAMA)), folder / "out"
    to_megatron = ("--to", "megatron", *SHARDING)
    heading("Casts of the Llama, beside a copy of the larger side")
    row("bf16 to fp16", convert(source, out, *to_megatron, "--dtype", "fp16"), copy(source))
    widening = convert(source, out, *to_megatron, "--dtype", "fp32")
    shutil.rmtree(source)
    copying = copy(out)
    row("bf16 to fp32", widening, copying)
    row("fp32 to bf16", convert(out, source, "--dtype", "bf16"), copying)
    row("fp32 to fp16", convert(out, source, "--dtype", "fp16"), copying)


def fp8(folder):
    source, out = write_hf(folder / "hf", *as_block_fp8(MOE, hf_shapes(MOE))), folder / "out"
    to_hf = convert(source, out)
    heading(f"Block FP8, {gigabytes(source):.2f} GB, to bf16, beside a copy of the output")
    copying = copy(out)
    row("hf to hf", to_hf, copying)
    row("hf to megatron", convert(source, out, "--to", "megatron", *SHARDING, "--ep", 2), copying)


BENCHMARKS = {
    "llama": lambda folder: there_and_back(folder, "Llama", LLAMA, *SHARDING, with_script=True),
    "tenth": lambda folder: there_and_back(folder, "A tenth of that", TENTH, *SHARDING),
    "cast": casts,
    "gpt2": lambda folder: there_and_back(folder, "GPT-2, transposed", GPT2, *SHARDING),
    "moe": lambda folder: there_and_back(folder, "Qwen3-MoE", MOE, *SHARDING, "--ep", 2),
    "fp8": fp8,
    "start": lambda folder: print(
        f"\n`reloom --help`: {measure([RELOOM, '--help'], repeats=9).seconds:.2f} s"
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(BENCHMARKS)} [all]")
    parser.add_argument("--disk", metavar="FOLDER", help="measure this folder's disk, and not tmpfs")
    given = parser.parse_args()
    if given.disk:
        with scratch(given.disk) as folder:
            on_disk(folder)
    for name in given.tables or ([] if given.disk else BENCHMARKS):
        with scratch() as folder:
            BENCHMARKS[name](folder)
