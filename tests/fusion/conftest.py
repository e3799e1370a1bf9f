import os
from collections import Counter

import pytest
import torch
from huggingface_hub import constants

from reloom.fusion import bert_shortcut, decoder_attention, fast_operators
from reloom.fusion.layer_parts import Block
from reloom.fusion.layers import LayerForward
from reloom.fusion.native_path import NativeRun
from reloom.kernels import fast_linear, launch
from reloom.kernels.choice import VARIABLE
from tests.fusion.tiny import HAS_KERNELS


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """Merely importing transformers' bark or gpt_neo asks the Hub about attention kernels."""
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """Counts what ran: fused `layers`, `packings` of a batch, `sdpa` in decoders, `native` calls, `onednn` products.

    The path is pinned, because the rule would leave such small linears to torch.
    Setting RELOOM_KERNELS tests another.
    """
    monkeypatch.setenv(VARIABLE, os.environ.get(VARIABLE) or ("native" if HAS_KERNELS else "torch"))
    counts = Counter()
    fast_linear._onednn_works(torch.float32)
    monkeypatch.setattr(fast_linear, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(fast_linear, "FEW_ROWS", range(1, 10_000))
    monkeypatch.setattr(fast_operators, "LEAST_PINNED_MULTIPLICATIONS", 0)

    def count(owner, attribute, name, amount=lambda *_: 1):
        original = getattr(owner, attribute)

        def counting(*args, **kwargs):
            counts[name] += amount(*args)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, attribute, counting)

    count(Block, "bind", "layers")
    count(NativeRun, "__call__", "layers", lambda run: len(run.layers))
    count(LayerForward, "run", "packings")
    count(bert_shortcut._Whole, "__call__", "layers", lambda whole, *_: len(whole.model.encoder.layer))
    count(bert_shortcut._Whole, "__call__", "packings")
    count(launch, "run", "native")
    count(decoder_attention, "_attend", "sdpa")
    count(fast_linear, "onednn_linear", "onednn")
    return counts
