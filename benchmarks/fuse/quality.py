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
    return F.normalize((model(**inputs)[0] * inputs.attention_mask[..., None]).sum(dim=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=int, default=64, help="passages, and as many queries")
    options = parser.parse_args()
    count = options.texts
    print(
        "Cosine of mean-pooled embeddings to float32's, and the share of each query's 10 best passages kept"
    )
    for name in options.models:
        model, tokenizer = (
            AutoModel.from_pretrained(name, dtype=torch.float32),
            AutoTokenizer.from_pretrained(name),
        )
        inputs = tokenizer(texts.queries(count) + texts.passages(count), padding=True, return_tensors="pt")
        exact = embed(reloom.fuse(model), inputs)
        for precision in "bf16", "int8":
            if "is ignored" in reloom.fusion_report(reloom.fuse(model, precision=precision)).kernels:
                continue
            rounded = embed(model, inputs)
            cosines = (exact * rounded).sum(dim=1)
            best, found = ((each[:count] @ each[count:].T).topk(10).indices for each in (exact, rounded))
            kept = (best[:, :, None] == found[:, None]).any(dim=2).float().mean()
            closeness = f"mean {cosines.mean():.5f}  least {cosines.min():.5f}"
            print(f"{name:42}{precision}  {closeness}  kept {kept:.1%}", flush=True)


if __name__ == "__main__":
    main()
