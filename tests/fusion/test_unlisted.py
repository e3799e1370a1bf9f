"""Types that the table does not list: fused if their layers have a known form, and never wrongly."""

import pytest
import torch
from transformers.models.mistral import modeling_mistral

import reloom
from tests.fusion.tiny import LAYERS, MASK, assert_agree, assert_same, needs_kernels, pair, run, text, tiny

GROUPED = {"num_key_value_heads": 1, "head_dim": 16}
WHOLE = torch.ones_like(MASK[:2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_image_encoder(dtype, ran):
    stock = tiny("ijepa").to(dtype).float()
    fused = reloom.fuse(tiny("ijepa").to(dtype)).float()
    pixels = torch.randn(2, 3, 16, 16)
    run(fused, pixels)
    ran.clear()
    assert_same(run(fused, pixels)[0], run(stock, pixels)[0])
    assert ran["layers"] == LAYERS


def test_padding_is_computed_unless_the_user_says_otherwise():
    stock, fused = (model.encoder for model in pair("plbart"))
    assert_same(run(fused, **text())[0], run(stock, **text())[0])
    reloom.fuse(fused, skip_padding=True)
    assert_agree(stock, fused, real_only=True)
    assert not run(fused, **text())[0][0, 7:].any()


@needs_kernels
def test_a_decoder_with_a_window(ran):
    stock, fused = pair("mistral", **GROUPED, sliding_window=4)
    assert_agree(stock, fused, MASK[:3])
    ran.clear()
    assert_agree(stock, fused, MASK[:3])
    assert ran["layers"] == LAYERS


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("big_bird", {}),  # BERT's names, and sparse attention on long inputs alone
        ("granite", GROUPED | {"residual_multiplier": 0.99}),
        ("gemma2", GROUPED),
        ("smollm3", GROUPED | {"no_rope_layers": [1, 1, 0]}),
    ],
)
def test_lookalikes_are_refused(model_type, settings):
    assert "no description" in reloom.can_fuse(tiny(model_type, **settings)).reason


@needs_kernels
def test_a_difference_that_only_long_inputs_show(monkeypatch):
    rotate = modeling_mistral.apply_rotary_pos_emb

    def sharper_when_long(query, *others):
        return rotate(query * (1 + (query.shape[2] > 8)), *others)

    monkeypatch.setattr(modeling_mistral, "apply_rotary_pos_emb", sharper_when_long)
    stock, fused = pair("mistral", **GROUPED)
    assert_agree(stock, fused, WHOLE[:, :8])
    assert not reloom.fusion_report(fused).left
    assert_agree(stock, fused, WHOLE[:, :9])
    assert "length 9" in reloom.fusion_report(fused).left["layers.0"]
