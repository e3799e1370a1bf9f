"""What `convert --check` adds to a conversion, and what `reloom diff` costs, on a 4 GB Llama.

Targets: the check takes at most as long as the conversion, and everything stays within 200 MB.
Name cases as arguments to run only those.
"""

import argparse
import shutil

from benchmarks import measure
from benchmarks.synthetic import hf_shapes, write_hf

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 10,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
CASES = {
    "hf": [],
    "cast": ["--dtype", "fp16"],
    "megatron": ["--to", "megatron"],
    "megatron-legacy": ["--to", "megatron-legacy", "--tp", "4", "--pp", "2"],
    "transpose": ["--to", "paddle"],
    "transpose-cast": ["--to", "paddle", "--dtype", "fp16"],
    "four-workers": ["--to", "paddle", "--dtype", "fp16", "--workers", "4"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--repeats", type=int)
    arguments = parser.parse_args()
    with measure.scratch() as folder:
        source, output = write_hf(folder / "llama", LLAMA, hf_shapes(LLAMA)), folder / "output"
        print(f"Llama, bfloat16, {measure.gigabytes(source):.1f} GB\n")
        print("| Flags | Convert, s | With `--check`, s | Added | Peak MB | `diff`, s | Peak MB |")
        print("|---|---|---|---|---|---|---|")
        for flags in (CASES[name] for name in arguments.cases or CASES):
            plain = measure.convert(source, output, *flags, repeats=arguments.repeats)
            checked = measure.convert(source, output, *flags, "--check", repeats=arguments.repeats)
            tolerance = ["--atol", "1e-7"] if "--dtype" in flags else []
            diff = measure.measure([measure.RELOOM, "diff", source, output, *tolerance], repeats=1)
            shutil.rmtree(output)
            print(
                f"| `{' '.join(flags) or '--to hf'}` | {plain.seconds:.2f} | {checked.seconds:.2f} "
                f"| {checked.seconds / plain.seconds - 1:.2f}x | {checked.megabytes:.0f} "
                f"| {diff.seconds:.2f} | {diff.megabytes:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
