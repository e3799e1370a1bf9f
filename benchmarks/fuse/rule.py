"""Holds the rule that picks a linear's path to "never slower than stock", and fails if it is by a tenth.

python -m benchmarks.fuse.rule
"""

import copy
import sys

import torch
from torch import nn
from transformers import Conv1D

from benchmarks.fuse.workers import timed
from reloom.fusion.fast_operators import LinearForward
from reloom.kernels.choice import library_for

ROWS = (1, 2, 4, 8, 16, 32, 64, 256)
LAYERS = [(nn.Linear, 576, 576), (nn.Linear, 1536, 576), (nn.Linear, 768, 3072), (nn.Linear, 2048, 2048)]
LAYERS += [(Conv1D, 768, 768), (Conv1D, 3072, 768)]


def speedup(stock, fused, x):
    rounds = [
        [timed(lambda own=own: [each(x) for each in own])[0] for own in (stock, fused)] for _ in range(40)
    ]
    before, after = map(min, zip(*rounds, strict=True))
    return before / after


@torch.inference_mode()
def main():
    least = torch.inf
    print(f"{'Speed over stock, by rows':30}" + "".join(f"{rows:7}" for rows in ROWS))
    for dtype in torch.float32, torch.bfloat16:
        for kind, first, second in LAYERS:
            # There are enough weights that they come from memory, as in a model.
            stock = [kind(first, second).to(dtype).eval() for _ in range(10_000_000 // first // second)]
            # Both read the same weights, since where they lie changes the time by a tenth.
            fused = copy.deepcopy(stock, {id(own): own for each in stock for own in each.parameters()})
            for each in fused:
                LinearForward(each, None).install()
            width = first if kind is nn.Linear else second
            # Without instructions for it, stock bfloat16 can take seconds on more rows.
            counts = ROWS if dtype is torch.float32 or library_for(None).has_fast_bfloat16 else ROWS[:4]
            gains = [speedup(stock, fused, torch.randn(rows, 1, width).to(dtype)) for rows in counts]
            label = f"{str(dtype)[6:]} {kind.__name__}({first}, {second})"
            print(f"{label:30}" + "".join(f"{gain:7.2f}" for gain in gains), flush=True)
            least = min(least, *gains)
    sys.exit(least < 0.9)


if __name__ == "__main__":
    main()
