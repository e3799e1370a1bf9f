"""A plain call of a BERT-like model goes around its `forward`; any other goes through it."""

import pytest
import torch
from transformers import BertModel

from reloom.fusion.layers import StackForward
from reloom.fusion.override import override_of
from tests.fusion.tiny import assert_agree, assert_same, pair, run, text


@pytest.fixture
def stack_calls(monkeypatch):
    calls, original = [], StackForward.__call__
    monkeypatch.setattr(StackForward, "__call__", lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


@pytest.mark.parametrize("model_type", ["bert", "camembert", "roberta", "xlm-roberta"])
def test_a_plain_call_gives_the_bits_of_the_long_way(model_type, stack_calls):
    fused, inputs = pair(model_type)[1], text()
    ids = inputs["input_ids"]
    for given in (
        inputs,
        {"input_ids": ids, "token_type_ids": ids % 2, "return_dict": True},
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": None},
    ):
        stack_calls.clear()
        found = run(fused, **given)
        assert not stack_calls
        wanted = run(override_of(fused).stock, **given)
        assert stack_calls and type(found) is type(wanted) and found.keys() == wanted.keys()
        assert all(map(torch.equal, found.values(), wanted.values()))


@pytest.mark.parametrize(
    ("setting", "value"), [("return_dict", False), ("output_hidden_states", True), ("is_causal", True)]
)
def test_a_setting_that_is_changed_after_fusing_counts(setting, value):
    models, ids = pair(), text()["input_ids"]
    for model in models:
        setattr(model.config, setting, value)
    wanted, found = (run(model, ids) for model in models)
    assert type(found) is type(wanted) and len(found) == len(wanted)
    assert_same(found[0], wanted[0])


def test_a_hook_on_the_encoder_is_called():
    fused, seen = pair()[1], []
    fused.encoder.register_forward_hook(lambda *_: seen.append(1))
    run(fused, **text())
    assert seen


def test_a_release_with_another_forward_keeps_it(monkeypatch):
    (stock, fused), original = pair(), BertModel.forward

    def forward(self, input_ids=None, **others):
        output = original(self, input_ids, **others)
        output.last_hidden_state = output.last_hidden_state * 2
        return output

    monkeypatch.setattr(BertModel, "forward", forward)
    assert_agree(stock, fused)
