"""An upcycled model starts with its dense model's loss in the real Megatron, and learns."""

import pytest
import torch

import reloom
from tests.frameworks.megatron.judge import megatron_calls
from tests.models import loaded, saved, token_ids

TRAINING = "--optimizer sgd --lr 0.05 --train-iters 3 --rerun-mode disabled --moe-aux-loss-coeff 0.01"


@pytest.mark.parametrize("recipe", ["llama-tied", "qwen2"])
def test_it_trains(tmp_path, recipe):
    source, tokens = saved(tmp_path / "dense", recipe, vocab_size=128), token_ids()[:1, :9]
    report = reloom.edit(source, tmp_path / "run", "megatron", experts=4, experts_per_token=2, ep=2)
    flags = [*report.load_flags, *TRAINING.split(), "--load", str(tmp_path / "run")]
    losses, apart = megatron_calls(f"{__package__}.upcycled:train", flags, tokens=tokens, steps=2)[0]
    with torch.no_grad():
        assert losses[0] == pytest.approx(loaded(source)(tokens, labels=tokens).loss.item(), abs=1e-5)
    assert losses[1] < losses[0] - 0.01 and apart > 0
