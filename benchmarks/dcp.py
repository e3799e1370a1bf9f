"""Converts 4 GB of FSDP's, verl's and ZeRO's files beside their own tools: `python -m benchmarks.dcp [TABLE]...`.

It takes 14 GB of tmpfs, and the peers from the environments that `scripts/test-frameworks resuming` makes.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from benchmarks.dcp_files import write_fsdp, write_sparse_fsdp, write_verl, write_zero3
from benchmarks.measure import RELOOM, convert, gigabytes, heading, measure, row, scratch

ENVIRONMENTS = Path(__file__).parents[1] / ".venvs"
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 32000}
LLAMA |= {"hidden_size": 1536, "intermediate_size": 4096, "num_attention_heads": 12}
LLAMA_70B = LLAMA | {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}


def compare(title, source, conversions, peer=None, command=(), repeats=3):
    """`cp -r` copies the output of the first conversion."""
    output, copying = source.with_name("out"), None
    heading(f"{title}, {gigabytes(source):.1f} GB")
    for flags in conversions:
        cost = convert(source, output, *flags.split(), repeats=repeats)
        if not copying:
            copy = source.with_name("copy")
            row("`cp -r`", copying := measure(["cp", "-r", output, copy], copy, repeats), copying)
            shutil.rmtree(copy)
        row(f"`{flags}`", cost, copying)
    if peer:
        row(peer, measure(command, output, repeats=1), copying)


def weights(source, layers, repeats):
    write_fsdp(source, LLAMA | {"num_hidden_layers": layers or 32}, with_state=False)
    peer = [sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"]
    peer += [source, source.with_name("one.pt")]
    compare("FSDP2", source, ["--to hf"], "`dcp_to_torch_save`", peer, repeats)


def state(source, layers, repeats):
    write_fsdp(source, LLAMA | {"num_hidden_layers": layers or 8}, with_state=True)
    compare(
        "FSDP2",
        source,
        ["--to hf --optimizer", "--to megatron --optimizer --global-batch-size 8"],
        repeats=repeats,
    )


def muon(source, layers, repeats):
    write_fsdp(source, LLAMA | {"num_hidden_layers": layers or 12}, with_state=True, with_muon=True)
    flags = "--to megatron --optimizer --global-batch-size 8 --accept muon-update"
    compare("FSDP2 with Muon", source, [flags], repeats=repeats)


def verl(source, layers, repeats):
    write_verl(source, LLAMA | {"num_hidden_layers": layers or 32})
    path = f"PYTHONPATH={ENVIRONMENTS}/resuming/apart/verl:{ENVIRONMENTS}/resuming"
    peer = [
        "env",
        path,
        sys.executable,
        "-m",
        "verl.model_merger",
        "merge",
        "--backend",
        "fsdp",
        "--local_dir",
        source,
    ]
    peer += ["--target_dir", source.with_name("out")]
    compare("verl", source, ["--to hf --dtype bf16"], "verl's merger", peer, repeats)


def universal(source, layers, repeats):
    write_zero3(source, LLAMA | {"num_hidden_layers": layers or 8})
    peer = [ENVIRONMENTS / "deepspeed/bin/python", "-m", "deepspeed.checkpoint.ds_to_universal"]
    peer += ["--input_folder", source / "global_step9", "--output_folder", source.with_name("out")]
    peer = ["env", "DS_ACCELERATOR=cpu", *peer]
    compare("ZeRO 3", source, ["--to deepspeed-universal --optimizer"], "`ds_to_universal`", peer, repeats)


def plan(source, layers, repeats):
    write_sparse_fsdp(source, LLAMA_70B | {"num_hidden_layers": layers or 80}, ranks=512)
    print(
        f"\nLlama-3-70B from 512 ranks, {gigabytes(source):.0f} GB\n\n| Plan | Seconds | Peak MB |\n|---|---|---|"
    )
    for flags in ("--to hf --optimizer", "--to megatron --optimizer --global-batch-size 8 --tp 8 --pp 4"):
        cost = measure(
            [RELOOM, "convert", source, source.with_name("out"), "--dry-run", *flags.split()], repeats=1
        )
        print(f"| `{flags}` | {cost.seconds:.1f} | {cost.megabytes:.0f} |", flush=True)


TABLES = {table.__name__: table for table in (weights, state, muon, verl, universal, plan)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"of {', '.join(TABLES)} [all]")
    parser.add_argument("--repeats", type=int, help="runs of reloom and of cp; each peer runs once")
    parser.add_argument("--layers", type=int, help="a smaller model, for a trial")
    given = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each peer would compile torch anew
    for name in given.tables or TABLES:
        with scratch() as folder:
            TABLES[name](folder / "source", given.layers, given.repeats)


if __name__ == "__main__":
    main()
