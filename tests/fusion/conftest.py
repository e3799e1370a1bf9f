from collections import Counter

import pytest
import torch
from huggingface_hub import constants

from reloom.fusion import sdpa
from reloom.fusion.block import Block
from reloom.fusion.stack import LayerForward
from reloom.kernels import fast_linear


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """Merely importing transformers' bark or gpt_neo asks the Hub about attention kernels."""
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """Counts what ran: fused `layers`, `packings` of a batch, `sdpa` in decoders and `onednn` products."""
    counts = Counter()
    fast_linear._onednn_works(torch.float32)
    monkeypatch.setattr(fast_linear, "MIN_MULTIPLICATIONS", 0)

    def count(owner, attribute, name):
        original = getattr(owner, attribute)

        def counting(*args, **kwargs):
            counts[name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, attribute, counting)

    count(Block, "bind", "layers")
    count(LayerForward, "run", "packings")
    count(sdpa, "_attend", "sdpa")
    count(fast_linear, "_onednn", "onednn")
    return counts
