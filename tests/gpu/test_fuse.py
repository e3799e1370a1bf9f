"""Fused models on the device, against their stock selves."""

import copy

import pytest
import torch

import reloom
from reloom.fusion import packing
from tests.fusion.test_padding import SPEECH, TYPES, random_masks
from tests.fusion.tiny import pair, run, text
from tests.gpu.conftest import DEVICE, needs_device

pytestmark = needs_device
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="has no counterpart on a CPU")


def on_device(inputs):
    return {name: value.to(DEVICE) for name, value in inputs.items()}


def encoders(model_type, dtype, skip_padding=None):
    models = (each.to(DEVICE, dtype) for each in pair(model_type, skip_padding=skip_padding))
    return [each.get_encoder() if each.config.is_encoder_decoder else each for each in models]


@pytest.mark.parametrize("model_type", [name for name in TYPES if name not in SPEECH])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("skip_padding", [None, True])
def test_as_accurate_as_stock(model_type, dtype, skip_padding):
    stock, fused = encoders(model_type, dtype, skip_padding)
    exact = copy.deepcopy(stock).float()
    for mask in random_masks(0):
        inputs = on_device(text(mask))
        visible = inputs["attention_mask"].bool() | (not skip_padding)
        wanted, theirs, ours = (run(each, **inputs)[0][visible].float() for each in (exact, stock, fused))
        finite = theirs.isfinite()
        assert (ours - wanted)[finite].norm() <= 1.5 * (theirs - wanted)[finite].norm() + 1e-4 * wanted.norm()
    # A layer that failed its first comparison would have run its stock code.
    assert not [why for why in reloom.fusion_report(fused).left.values() if "on an input" in why]


@needs_cuda
@pytest.mark.parametrize("model_type", ["bert", "modernbert", "eurobert"])
def test_tokens_stay_packed_and_no_layer_waits(model_type, monkeypatch):
    if packing._flash_attention(torch.device(DEVICE, 0)) is None:
        pytest.skip("this GPU, or this torch, has no variable-length attention")
    fused, inputs = encoders(model_type, torch.bfloat16, True)[1], on_device(text(random_masks(0)[0]))
    run(fused, **inputs)
    arrange = packing.arrange

    def forbidding_waits(*arguments):
        tokens = arrange(*arguments)
        torch.cuda.set_sync_debug_mode("error")
        return tokens

    monkeypatch.setattr(packing, "arrange", forbidding_waits)
    monkeypatch.setattr(packing, "_sdpa", None)
    try:
        run(fused, **inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not reloom.fusion_report(fused).left


@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "qwen3"])
def test_generation(model_type):
    inputs = on_device(text(random_masks(0)[0].flip(1)))
    models = (each.to(DEVICE) for each in pair(model_type, "ForCausalLM"))
    assert torch.equal(*(each.generate(**inputs, max_new_tokens=4, do_sample=False) for each in models))


@needs_cuda
def test_data_parallel():
    stock, fused = (each.to(DEVICE) for each in pair())
    inputs = on_device(text())
    parallel = torch.nn.DataParallel(fused, [0, torch.cuda.device_count() - 1])
    torch.testing.assert_close(run(parallel, **inputs)[0], run(stock, **inputs)[0], atol=1e-3, rtol=0)
