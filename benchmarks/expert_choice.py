"""ExpertChoiceMoE beside plain PyTorch: `python -m benchmarks.expert_choice [--device cuda]`."""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
from torch import nn

from reloom.nn import ExpertChoiceMoE

BATCH, LENGTH, HIDDEN, INTER, EXPERTS = 10, 128, 1024, 4096, 8
CAPACITY = LENGTH // 16
LOOP, OURS, FLOOR = "Loop over `nn.Linear` experts", "`ExpertChoiceMoE`", "GEMM floor"


def chosen(gate):
    """Each expert's rows among all tokens, and their probabilities."""
    shares, positions = gate.float().softmax(-1).permute(2, 0, 1).topk(CAPACITY)
    rows = positions + torch.arange(BATCH, device=gate.device)[:, None] * LENGTH
    return rows.flatten(1), shares.flatten(1)[..., None].to(gate.dtype)


def loop(experts, x, gate):
    tokens = x.flatten(0, 1)
    y = tokens.clone()
    for expert, rows, shares in zip(experts, *chosen(gate), strict=True):
        y.index_add_(0, rows, expert(tokens[rows]) * shares)
    return y.view_as(x)


def linear_experts(layer):
    """Separate parameters, which train fastest: a loop that indexes a stack pays for it in every gradient."""
    experts = nn.ModuleList()
    for w0, b0, w1, b1 in zip(*layer.parameters(), strict=True):
        expert = nn.Sequential(nn.Linear(HIDDEN, INTER), nn.GELU(), nn.Linear(INTER, HIDDEN)).to(w0)
        expert.load_state_dict({"0.weight": w0.T, "0.bias": b0[0], "2.weight": w1.T, "2.bias": b1[0]})
        experts.append(expert)
    return experts


def sliced_experts(layer):
    def expert(w0, b0, w1, b1):
        return lambda tokens: torch.addmm(b1, F.gelu(torch.addmm(b0, tokens, w0)), w1)

    return [expert(*own) for own in zip(*layer.parameters(), strict=True)]


def batched(layer, x, gate):
    tokens, (rows, shares) = x.flatten(0, 1), chosen(gate)
    inner = F.gelu(torch.baddbmm(layer.bmm_bias0, tokens[rows], layer.bmm_weight0))
    outputs = torch.baddbmm(layer.bmm_bias1, inner, layer.bmm_weight1) * shares
    return tokens.index_add(0, rows.flatten(), outputs.flatten(0, 1)).view_as(x)


def floor(like):
    """The layer's arithmetic and nothing else, as two large products.

    One expert's weights serve all rows, so an eighth as many are read from memory.
    """
    tokens = torch.randn(EXPERTS * BATCH * CAPACITY, HIDDEN).to(like)
    w0, w1 = torch.randn(INTER, HIDDEN).to(like), torch.randn(HIDDEN, INTER).to(like)
    return lambda: F.linear(F.linear(tokens, w0), w1)


def race(title, runners, device, rounds):
    """Runners take turns, so that drift in the machine's speed reaches all alike."""
    times = {name: [] for name in runners}
    for _ in range(1 + rounds):
        for name, run in runners.items():
            started = time.perf_counter()
            run()
            torch.get_device_module(device).synchronize()
            times[name].append(time.perf_counter() - started)
    shortest = {name: min(taken) for name, taken in times.items()}
    print(f"\n{title}\n\n| Method | ms | Speed against the loop |\n|---|---|---|")
    for name, seconds in shortest.items():
        print(f"| {name} | {seconds * 1e3:.1f} | {shortest[LOOP] / seconds:.2f}x |", flush=True)
    if FLOOR in shortest:
        print(f"\n{OURS} runs at {shortest[FLOOR] / shortest[OURS]:.0%} of the floor's speed.")


def compare(dtype, device, rounds, trains):
    torch.manual_seed(0)
    layer = ExpertChoiceMoE(HIDDEN, INTER, EXPERTS, device=device, dtype=dtype)
    experts = linear_experts(layer)
    x = torch.randn(BATCH, LENGTH, HIDDEN, device=device, dtype=dtype, requires_grad=True)
    gate = torch.randn(BATCH, LENGTH, EXPERTS, device=device, dtype=dtype, requires_grad=True)
    twin = copy.deepcopy(layer)
    upstream = torch.randn_like(x)
    methods = {
        LOOP: lambda: loop(experts, x, gate),
        "`baddbmm`": lambda: batched(twin, x, gate),
        OURS: lambda: layer(x, gate),
    }

    def training(method):
        def step():
            method().backward(upstream)
            for tensor in x, gate, *layer.parameters(), *twin.parameters(), *experts.parameters():
                tensor.grad = None

        return step

    with torch.inference_mode():
        layer.eval()
        slices = sliced_experts(twin)
        runners = {
            LOOP: methods[LOOP],
            "Loop over the stacked weights": lambda: loop(slices, x, gate),
        } | methods
        for run in runners.values():
            torch.testing.assert_close(
                run(), layer(x, gate), rtol=0, atol=1e-4 if dtype.itemsize == 4 else 0.07
            )
        race(f"Inference, {dtype}", runners | {FLOOR: floor(x)}, device, 4 * rounds)
    if not trains:
        return
    layer.train()
    steps = {name: training(method) for name, method in methods.items()}
    race(f"Forward and backward, {dtype}", steps, device, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--inference", action="store_true", help="leave out training")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads")
    for dtype in arguments.dtypes:
        compare(getattr(torch, dtype), arguments.device, arguments.rounds, not arguments.inference)


if __name__ == "__main__":
    main()
