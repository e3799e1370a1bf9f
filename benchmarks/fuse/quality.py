"""What `precision` costs on trained models and real text, against the same model in float32.

python -m benchmarks.fuse.quality [MODEL ...]
"""

import argparse

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import reloom
from benchmarks.fuse import texts

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "google-bert/bert-base-uncased",
    "answerdotai/ModernBERT-base",
]


@torch.inference_mode()
def embed(model, inputs):
    """Gives the embeddings under each pooling. The texts are padded on the right."""
    states, mask = model(**inputs)[0], inputs.attention_mask[..., None]
    pooled = {
        "mean": (states * mask).sum(dim=1),
        "first": states[:, 0],
        "last": states[torch.arange(len(mask)), mask.sum(dim=(1, 2)) - 1],
        "max": states.masked_fill(mask == 0, -torch.inf).amax(dim=1),
        "weighted": (states * mask * mask.cumsum(dim=1)).sum(dim=1),
    }
    return {name: F.normalize(each) for name, each in pooled.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=int, default=64, help="passages, and as many queries")
    options = parser.parse_args()
    count = options.texts
    print(
        "The least cosine to float32 under each pooling, and the share of each query's 10 best passages kept"
    )
    for name in options.models:
        model, tokenizer = (
            AutoModel.from_pretrained(name, dtype=torch.float32),
            AutoTokenizer.from_pretrained(name),
        )
        inputs = tokenizer(texts.queries(count) + texts.passages(count), padding=True, return_tensors="pt")
        exact = embed(reloom.fuse(model, skip_padding=True), inputs)
        for precision in "bf16", "int8":
            reloom.fuse(model, precision=precision, skip_padding=True)
            if "is ignored" in reloom.fusion_report(model).kernels:
                continue
            rounded = embed(model, inputs)
            least = "  ".join(f"{way} {(exact[way] * rounded[way]).sum(dim=1).min():.4f}" for way in exact)
            means = exact["mean"], rounded["mean"]
            best, found = ((each[:count] @ each[count:].T).topk(10).indices for each in means)
            kept = (best[:, :, None] == found[:, None]).any(dim=2).float().mean()
            print(f"{name:42}{precision}  {least}  kept {kept:.1%}", flush=True)


if __name__ == "__main__":
    main()
