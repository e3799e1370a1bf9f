"""A real model in each form. `python -m tests.frameworks.engines.real` prints the table of docs/quantised.md."""

import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers

import reloom
from tests.frameworks.engines.judge import Engine, gap, log_probabilities
from tests.models import loaded

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
FORMS = (None, "fp8", "int4", "nvfp4")
_CHAPTERS = ("execmodel", "objects", "attribute-access", "exceptions")  # of Python's reference manual
_SERVED_TOKENS = 96


def texts(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [tokenizer(" ".join(topics[chapter].split())).input_ids[:384] for chapter in _CHAPTERS]


def served_gap(vllm, name, quantize, folder):
    """Writes `folder`/out. Gives vLLM's mean distance from the values that it holds, computed in float32."""
    tokens = texts(name)[0][:_SERVED_TOKENS]
    reloom.convert(name, folder / "out", quantize=quantize)
    reloom.convert(folder / "out", folder / "plain", dtype="bf16")
    wanted = log_probabilities(loaded(folder / "plain"), tokens)
    return gap(vllm.log_probabilities(folder / "out", tokens), wanted).mean().item()


def adapter_gaps(vllm, name, folder):
    """Trains an adapter. Gives vLLM's mean distance from peft with it, and that of the base alone."""
    tokens, model = texts(name)[0][:_SERVED_TOKENS], loaded(name)
    without, ids = log_probabilities(model, tokens), torch.tensor([tokens[:32]])
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(3):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "adapter")
    reloom.convert(name, folder / "base")
    reloom.convert(folder / "adapter", folder / "served", "peft", base=folder / "base", for_="vllm")
    wanted, got = (
        log_probabilities(model, tokens),
        vllm.log_probabilities(folder / "base", tokens, adapter=folder / "served"),
    )
    return gap(got, wanted).mean().item(), gap(without, wanted).mean().item()


def _row(vllm, name, quantize, folder):
    distance = served_gap(vllm, name, quantize, folder)
    size = sum(file.stat().st_size for file in (folder / "out").glob("*.safetensors"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "out", dtype=torch.float32)
    perplexity = math.exp(-torch.cat([log_probabilities(model, text) for text in texts(name)]).mean())
    return f"| {name} | {quantize or 'bfloat16'} | {size / 1e6:.0f} | {perplexity:.2f} | {distance:.3f} |"


if __name__ == "__main__":
    with Engine("vllm") as engine:
        for each in MODELS:
            for form in FORMS:
                with tempfile.TemporaryDirectory() as scratch:
                    print(_row(engine, each, form, Path(scratch)), flush=True)
            with tempfile.TemporaryDirectory() as scratch:
                print(
                    "With an adapter: {:.3f}; the base alone: {:.3f}".format(
                        *adapter_gaps(engine, each, Path(scratch))
                    )
                )
