"""Forked workers, Ctrl-C and `nn.DataParallel`."""

import copy
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from reloom.kernels import choice, launch
from tests.fusion.tiny import assert_agree, needs_kernels, pair, randomised, run, text

WORKERS = """
import multiprocessing, torch, reloom
from tests.fusion.tiny import run, text, tiny

def answer(number):
    return run(models[number % 2], **text())[0].float().numpy().tobytes(), torch.get_num_threads()

torch.set_num_threads(2)
models = [reloom.fuse(tiny(), precision="int8"), reloom.fuse(tiny().bfloat16())]
for _ in range(2):  # The first workers are forked before any call, and the others after one.
    with multiprocessing.get_context("fork").Pool(2) as pool:
        answers = pool.map_async(answer, range(8), chunksize=1).get(timeout=30)
    assert answers == [answer(0), answer(1)] * 4
"""


@pytest.mark.thorough
def test_forked_workers_give_their_parents_bits():
    environment = {name: value for name, value in os.environ.items() if name != choice.VARIABLE}
    subprocess.run(
        [sys.executable, "-c", WORKERS], check=True, cwd=Path(__file__).parents[2], env=environment
    )


@needs_kernels
def test_ctrl_c_does_not_wait_for_the_batch(monkeypatch):
    stock, fused = pair()
    whole, library, runs = run(fused, **text())[0], choice.library_for(None), []

    def counted(call):
        runs.append(1)
        if len(runs) == interrupted_at:
            signal.raise_signal(signal.SIGINT)
        return library.run(call)

    monkeypatch.setattr(choice, "_load", lambda name: library._replace(run=counted))
    monkeypatch.setattr(launch, "_WORK_PER_THREAD", 1)
    fused, interrupted_at = copy.deepcopy(fused), 3
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    try:
        with pytest.raises(KeyboardInterrupt):
            run(fused, **text())
    finally:
        signal.signal(signal.SIGINT, handler)
    assert torch.equal(run(fused, **text())[0], whole) and len(runs) > 20
    monkeypatch.setattr(launch, "TOKENS_PER_THREAD", 20)
    assert_agree(stock, fused)


@pytest.mark.parametrize("model_type", ["bert", "gpt_neo"])
@pytest.mark.parametrize("is_copy", [False, True])
def test_data_parallel_replicas_use_their_own_weights(model_type, is_copy, monkeypatch):
    """Only the broadcast needs a GPU, so it is replaced by one that hands out another model's weights."""
    other, fused = pair(model_type)
    randomised(other)
    sent = [list(other.parameters()), [], list(other.buffers())]
    replicating = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(replicating, "_broadcast_coalesced_reshape", lambda *_, **__: [sent.pop(0)])
    (replica,) = torch.nn.parallel.replicate(copy.deepcopy(fused) if is_copy else fused, [0], detach=True)
    assert_agree(other, replica)
