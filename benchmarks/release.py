"""Merges a rank-16 adapter into a Llama of 4 GB, and quantises it: `python -m benchmarks.release [REPEATS]`."""

import json
import shutil
import sys

from benchmarks.measure import convert, gigabytes, heading, measure, row, scratch
from benchmarks.synthetic import hf_shapes, write_hf
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Zeros

RANK = 16
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
WITH_PEFT = """
import sys, peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""


def write_adapter(folder, shapes):
    """It is of rank 16, on every linear."""
    modules = {name.removesuffix(".weight"): t.shape for name, t in shapes.items() if "_proj" in name}
    factors = {
        f"base_model.model.{module}.lora_{part}.weight": Zeros(shape, FLOAT32)
        for module, (rows, columns) in modules.items()
        for part, shape in (("A", (RANK, columns)), ("B", (rows, RANK)))
    }
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 32, "target_modules": list(modules)}
    adapter = write_hf(folder, {}, factors)
    (adapter / "config.json").unlink()
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    return adapter


def main(repeats: int = 3) -> None:
    with scratch() as folder:
        shapes, out = hf_shapes(LLAMA), folder / "out"
        base = write_hf(folder / "base", LLAMA, shapes)
        adapter = write_adapter(folder / "adapter", shapes)
        heading(f"Llama in bfloat16, {gigabytes(base):.1f} GB")
        copying = measure(["cp", "-r", base, out], out, repeats)
        row("`cp -r`", copying, copying)
        row("`--base`", convert(adapter, out, "--base", base, repeats=repeats), copying)
        row("`--quantize fp8`", convert(base, out, "--quantize", "fp8", repeats=repeats), copying)
        row("peft", measure([sys.executable, "-c", WITH_PEFT, base, adapter, out], out, repeats), copying)
        shutil.rmtree(out)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
