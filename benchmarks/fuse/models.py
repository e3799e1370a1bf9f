"""Times generation, vision and speech models, fused against stock, taking turns in one process.

python -m benchmarks.fuse.models [gpt2 t5-small vit ...]
"""

import argparse
import copy
import time

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForCTC, AutoModelForSeq2SeqLM

import reloom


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


def timed(run, model):
    start = time.perf_counter()
    run(model)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"float32, {torch.get_num_threads()} threads, best of {options.rounds} rounds")
    for case in options.cases:
        loader, name, workloads = CASES[case]
        # Both are copies, so that neither reads its weights from a mapped file.
        stock = copy.deepcopy(loader.from_pretrained(name, dtype=torch.float32).eval())
        fused = reloom.fuse(copy.deepcopy(stock))
        for workload, make in workloads.items():
            run = make()
            with torch.inference_mode():
                wanted, found = run(stock), run(fused)
                times = [(timed(run, stock), timed(run, fused)) for _ in range(options.rounds)]
            ratios = [before / after for before, after in times]
            before, after = (min(column) * 1e3 for column in zip(*times, strict=True))
            if wanted.is_floating_point():
                agreement = f"max error {(found - wanted).abs().max():.0e}"
            else:
                agreement = "same tokens" if torch.equal(found, wanted) else "DIFFERENT TOKENS"
            print(
                f"{case:10}{workload:19}{before:7.0f} ms ->{after:6.0f} ms  {before / after:.2f}x"
                f" ({min(ratios):.2f}-{max(ratios):.2f})  {agreement}",
                flush=True,
            )


if __name__ == "__main__":
    main()
