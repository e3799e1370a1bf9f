"""Times fused encoders beside stock SDPA on a GPU. The weights are random, so nothing is downloaded.

python -m benchmarks.fuse.gpu [--device cuda]
"""

import argparse
import copy

import numpy as np
import torch
from transformers import AutoModel, BertConfig, ModernBertConfig

import reloom
from benchmarks.fuse.encoders import WORKLOADS, batch
from benchmarks.fuse.workers import timed


def shortest(model, ids, mask, rounds):
    def call():
        model(ids, attention_mask=mask)
        torch.get_device_module(ids.device).synchronize()

    return min(timed(call)[0] for _ in range(rounds + 1))


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument(
        "--workloads", nargs="*", choices=WORKLOADS, default=["uneven", "8x128", "4x512", "1x16"]
    )
    options = parser.parse_args()
    print(f"{'ms, bfloat16':24}{'stock':>9}{'fused':>9}{'skipping':>9}")
    for config in BertConfig(), ModernBertConfig():
        stock = AutoModel.from_config(config).to(options.device, torch.bfloat16).eval()
        models = stock, *(reloom.fuse(copy.deepcopy(stock), skip_padding=each) for each in (None, True))
        for workload in options.workloads:
            random = np.random.default_rng(0)
            ids, mask = torch.from_numpy(batch(random, WORKLOADS[workload](random)[0])).to(options.device)
            times = "".join(f"{shortest(each, ids, mask, options.rounds) * 1e3:9.2f}" for each in models)
            print(f"{config.model_type:12}{workload:12}{times}", flush=True)
        if left := reloom.fusion_report(models[2]).left:
            raise SystemExit(f"Some layers ran their stock code: {left}")


if __name__ == "__main__":
    main()
