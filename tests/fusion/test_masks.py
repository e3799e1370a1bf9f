"""Masks of every form, and the heads that look at masked positions."""

import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import reloom
from reloom.fusion import torch_path
from reloom.kernels import launch
from tests.fusion.tiny import (
    BATCH,
    HEADS,
    LAYERS,
    LENGTH,
    MASK,
    assert_agree,
    assert_same,
    needs_kernels,
    pair,
    run,
    text,
)

MASKS = st.integers(1, 9).flatmap(
    lambda length: st.lists(st.lists(st.booleans(), min_size=length, max_size=length), min_size=1, max_size=7)
)


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "roformer", "modernbert", "deberta-v2", "qwen3"])
def test_any_mask_in_any_number_of_parts(model_type, monkeypatch):
    stock, fused = pair(model_type, num_hidden_layers=2, skip_padding=True)
    paths = st.sampled_from([os.environ["RELOOM_KERNELS"]] * 2 + ["torch"])

    @settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(MASKS, st.sampled_from([1, 5, 512]), paths)
    def check(rows, part_size, path):
        monkeypatch.setenv("RELOOM_KERNELS", path)
        monkeypatch.setattr(launch, "TOKENS_PER_THREAD", part_size)
        monkeypatch.setattr(torch_path, "TOKENS_PER_THREAD", part_size)
        mask = torch.tensor(rows).long()
        found, wanted = (run(model, **text(mask))[0] for model in (fused, stock))
        assert_same(found, wanted, mask)
        pooled = -1 if model_type == "qwen3" else 0
        assert_same(found[:, pooled], wanted[:, pooled])
        assert found.isfinite().all()

    check()


def test_no_mask(ran):
    stock, fused = pair()
    ran.clear()
    assert_agree(stock, fused, torch.ones_like(MASK), attention_mask=None)
    assert ran["layers"] == LAYERS


def additive(allowed):
    return torch.where(allowed, 0.0, torch.finfo(torch.float32).min)


SQUARE = (BATCH, 1, LENGTH, LENGTH)
REAL = MASK.bool()
FOUR_D = {
    "causal": torch.ones(SQUARE, dtype=torch.bool).tril(),
    "causal, additive": additive(torch.ones(SQUARE, dtype=torch.bool).tril()),
    "shared by the batch": torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(),
    "queries masked too": REAL[:, None, None] & REAL[:, None, :, None],
    "one for each head": torch.arange(BATCH * HEADS * LENGTH).view(BATCH, HEADS, 1, LENGTH) % 3 > 0,
    "soft": -3.0 * (1 - MASK[:, None, None]),
}


@pytest.mark.parametrize("model_type", ["bert", "t5"])
@pytest.mark.parametrize("name", FOUR_D)
def test_masks_that_are_not_padding_are_obeyed_everywhere(name, model_type, ran, monkeypatch):
    monkeypatch.setattr(torch_path, "TOKENS_PER_THREAD", 30)
    stock, fused = pair(model_type, "ForTextEncoding")
    ran.clear()
    assert_agree(stock, fused, torch.ones_like(MASK), attention_mask=FOUR_D[name])
    assert ran["layers"] == LAYERS


def test_padding_given_in_four_dimensions_is_skipped():
    stock, fused = pair(skip_padding=True)
    mask = additive(REAL[:, None, None].expand(SQUARE))
    assert_agree(stock, fused, attention_mask=mask, real_only=True)
    assert not run(fused, **text() | {"attention_mask": mask})[0][0, 7:].any()


def test_positions_that_restart_keep_documents_apart(ran):
    stock, fused = pair()
    positions = torch.cat([torch.arange(5), torch.arange(LENGTH - 5)]).expand(BATCH, -1)
    ran.clear()
    assert_agree(stock, fused, torch.ones_like(MASK), attention_mask=None, position_ids=positions)
    assert ran["layers"] == LAYERS


def test_causal_on_request():
    assert_agree(*pair(), torch.ones_like(MASK), attention_mask=None, is_causal=True)


def test_question_answering_keeps_its_loss():
    stock, fused = pair("bert", "ForQuestionAnswering")
    first = torch.zeros(BATCH, dtype=torch.long)
    found, wanted = (
        run(model, **text(), start_positions=first, end_positions=first) for model in (fused, stock)
    )
    assert_same(found.start_logits, wanted.start_logits)
    assert_same(found.loss, wanted.loss)


def test_a_summary_of_the_last_position_is_kept():
    stock, fused = pair("electra", "ForMultipleChoice", summary_type="last")
    inputs = {name: value.view(2, 3, LENGTH) for name, value in text().items()}
    assert_same(run(fused, **inputs).logits, run(stock, **inputs).logits)


@pytest.mark.parametrize(
    ("head", "settings"), [("ForCTC", {}), ("ForAudioFrameClassification", {}), ("", {"add_adapter": True})]
)
def test_speech_heads_that_read_padded_frames(head, settings):
    stock, fused = pair("wav2vec2", head, **settings)
    for name, parameter in (*stock.named_parameters(), *fused.named_parameters()):
        if name.startswith("adapter."):  # or its outputs reach hundreds, where float32 has no fourth decimal
            parameter.data /= 6
    inputs = {"input_values": torch.randn(2, 90), "attention_mask": torch.ones(2, 90).long()}
    inputs["attention_mask"][0, 40:] = 0
    assert_same(run(fused, **inputs)[0], run(stock, **inputs)[0])


def test_the_choice_can_be_overruled():
    classifier = pair("bert", "ForSequenceClassification", skip_padding=False)[1]
    run(classifier, **text())
    assert "would have saved" in reloom.fusion_report(classifier).padding
    answerer = reloom.fuse(pair("bert", "ForQuestionAnswering")[1], skip_padding=True)
    assert not run(answerer.bert, **text())[0][0, 7:].any()


@needs_kernels
@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_decoder_skips_padding_but_keeps_its_loss_its_last_logits_and_its_cache(model_type, side, ran):
    mask = MASK.sort(dim=1, descending=side == "right").values
    stock, fused = pair(model_type, "ForCausalLM", skip_padding=True)
    inputs = text(mask)
    ran.clear()
    labels = inputs["input_ids"].masked_fill(mask == 0, -100)
    found, wanted = (run(model, **inputs, labels=labels) for model in (fused, stock))
    assert (ran["layers"], ran["packings"]) == (LAYERS, 1)
    assert not found.logits[5, 5].any()
    assert_same(found.loss, wanted.loss)
    assert_same(found.logits[:, -1], wanted.logits[:, -1])
    step = {
        "input_ids": torch.full((BATCH, 1), 5),
        "attention_mask": torch.cat([mask, mask[:, :1] * 0 + 1], 1),
    }
    assert_same(run(fused, **step, cache=found.cache).logits, run(stock, **step, cache=wanted.cache).logits)


@needs_kernels
@pytest.mark.parametrize("model_type", ["deberta-v2", "qwen3"])
def test_hidden_states_and_a_cut_depth_in_todays_types(model_type):
    stock, fused = pair(model_type)
    stock.config.num_hidden_layers = fused.config.num_hidden_layers = 2
    mask = MASK[:2]
    assert_agree(stock, fused, mask)
    found, wanted = (
        run(model, **text(mask), output_hidden_states=True).hidden_states for model in (fused, stock)
    )
    assert_same(found[1], wanted[1], mask)
