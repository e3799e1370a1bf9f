"""A plain call of a BERT-like model goes around its `forward`; any other goes through it."""

import pytest
import torch
from transformers import BertModel

from reloom.fusion.layers import StackForward
from reloom.fusion.override import override_of
from tests.fusion.tiny import assert_agree, assert_same, needs_kernels, pair, run, text


@pytest.fixture
def stack_calls(monkeypatch):
    calls, original = [], StackForward.__call__
    monkeypatch.setattr(StackForward, "__call__", lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


@needs_kernels
@pytest.mark.parametrize("model_type", ["bert", "camembert", "roberta", "xlm-roberta"])
def test_a_plain_call_gives_the_results_of_the_long_way(model_type, stack_calls):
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
        torch.testing.assert_close(dict(found), dict(wanted), atol=2e-5, rtol=0)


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


@pytest.mark.parametrize("path", ["encoder", "embeddings.word_embeddings", "pooler.activation"])
def test_a_hook_is_called(path):
    fused, seen = pair()[1], []
    fused.get_submodule(path).register_forward_hook(lambda *_: seen.append(1))
    run(fused, **text())
    assert seen


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.resize_token_embeddings(95, mean_resizing=False),
        lambda model: model.embeddings.word_embeddings.weight.data.mul_(2),
        lambda model: setattr(model.embeddings.word_embeddings, "max_norm", 1.0),
        lambda model: model.embeddings.position_ids.add_(1).clamp_(max=63),
        lambda model: model.embeddings.token_type_ids[:, 4:].fill_(1),
        lambda model: model.embeddings.dropout.train(),
        lambda model: setattr(model.embeddings, "dropout", torch.nn.Tanh()),
        lambda model: setattr(model.embeddings.LayerNorm, "bias", None),
        lambda model: setattr(model.pooler, "activation", torch.nn.ReLU()),
        lambda model: setattr(model.pooler, "forward", lambda states: states[:, 1]),
        lambda model: setattr(model, "pooler", None),
        lambda model: model.encoder.layer.append(model.encoder.layer[0]),
        lambda model: setattr(model.encoder.layer[1].intermediate.intermediate_act_fn, "act", torch.relu),
        lambda model: model.double(),
    ],
)
def test_a_change_after_the_first_call_counts(change):
    models = pair()
    for model in models:
        run(model, **text())
        change(model)
    torch.testing.assert_close(*(dict(run(model, **text())) for model in models), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
@pytest.mark.parametrize(
    "inputs",
    [
        {"input_ids": torch.tensor([[5, 90]])},
        {"input_ids": torch.tensor([[-1, 5]])},
        {"input_ids": torch.tensor([[5.0, 6.0]])},
        {"input_ids": torch.full((1, 65), 5)},
        {"input_ids": torch.tensor([[5, 6]]), "token_type_ids": torch.tensor([[0, 2]])},
    ],
)
def test_bad_ids_raise_the_stock_error(model_type, inputs):
    messages = set()
    for model in pair(model_type):
        with pytest.raises((IndexError, RuntimeError)) as caught:
            run(model, **inputs)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_a_release_with_another_forward_keeps_it(monkeypatch):
    (stock, fused), original = pair(), BertModel.forward

    def forward(self, input_ids=None, **others):
        output = original(self, input_ids, **others)
        output.last_hidden_state = output.last_hidden_state * 2
        return output

    monkeypatch.setattr(BertModel, "forward", forward)
    assert_agree(stock, fused)
