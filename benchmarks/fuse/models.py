"""Times generation, vision and speech models, fused against stock, taking turns in one process.

python -m benchmarks.fuse.models [gpt2 t5-small vit ...]
"""

import argparse
import copy

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForCTC, AutoModelForSeq2SeqLM

import reloom
from benchmarks.fuse.workers import milliseconds, print_table, timed


def generating(batch):
    """32 new tokens, greedily, after 32 of prompt."""
    ids = torch.randint(1000, 20000, (batch, 32))
    options = {"min_new_tokens": 32, "max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
    return lambda model: model.generate(ids, attention_mask=torch.ones_like(ids), **options)


def reading(*size):
    signal = torch.randn(size)
    return lambda model: model(signal)[0]


GENERATE = {"generate, batch 1": lambda: generating(1), "generate, batch 8": lambda: generating(8)}
CASES = {
    "gpt2": (AutoModelForCausalLM, "openai-community/gpt2", GENERATE),
    "t5-small": (AutoModelForSeq2SeqLM, "google-t5/t5-small", GENERATE),
    "smollm2": (AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", GENERATE),
    "vit": (
        AutoModel,
        "google/vit-base-patch16-224",
        {"1 image": lambda: reading(1, 3, 224, 224), "8 images": lambda: reading(8, 3, 224, 224)},
    ),
    "wav2vec2": (AutoModelForCTC, "facebook/wav2vec2-base-960h", {"5 s": lambda: reading(1, 80000)}),
}


@torch.inference_mode()
def compared(run, stock, fused, rounds):
    turns = [[timed(run, model) for model in (stock, fused)] for _ in range(rounds)]
    before, after = (min(seconds for seconds, _ in own) for own in zip(*turns, strict=True))
    (_, wanted), (_, found) = turns[-1]
    if wanted.is_floating_point():
        agreement = f"within {(found - wanted).abs().max():.0e}"
    else:
        agreement = "the same tokens" if torch.equal(found, wanted) else "**other tokens**"
    return milliseconds(before), milliseconds(after), f"{before / after:.2f}x", agreement


def show(cases, rounds=3):
    torch.manual_seed(0)
    rows = []
    for case in cases:
        loader, name, workloads = CASES[case]
        # Both are copies, so that neither reads its weights from a mapped file.
        stock = copy.deepcopy(loader.from_pretrained(name, dtype=torch.float32).eval())
        fused = reloom.fuse(copy.deepcopy(stock))
        rows += [
            [f"{case}: {workload}", *compared(make(), stock, fused, rounds)]
            for workload, make in workloads.items()
        ]
    print_table(["Work", "Stock", "Fused", "Speed", "Output"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    show(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
