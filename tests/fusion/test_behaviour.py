"""A fused model is still an ordinary model."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import reloom
from reloom.kernels import fast_linear
from tests.fusion.tiny import (
    LAYERS,
    MASK,
    assert_agree,
    assert_same,
    pair,
    randomised,
    run,
    text,
    tiny,
)

both_kinds = pytest.mark.parametrize("model_type", ["bert", "gpt_neo"])


@both_kinds
def test_fuse_and_unfuse_are_idempotent_and_exact(model_type):
    model = tiny(model_type)
    before = [dict(vars(module)) for module in model.modules()]
    wanted, random_state = run(model, **text())[0], torch.get_rng_state()
    assert reloom.fuse(model) is model
    assert torch.equal(torch.get_rng_state(), random_state)
    report = reloom.fusion_report(model)
    assert reloom.fusion_report(reloom.fuse(model)) == report
    assert_same(run(model, **text())[0], wanted, MASK)
    assert reloom.unfuse(reloom.unfuse(model)) is model
    assert [vars(module) for module in model.modules()] == before
    assert torch.equal(run(model, **text())[0], wanted)


@pytest.mark.parametrize("model_type", ["bert", "gpt2", "vit"])
def test_saves_the_ordinary_checkpoint(model_type, tmp_path):
    stock, fused = pair(model_type)
    run(fused, torch.randn(1, 3, 16, 16) if model_type == "vit" else text()["input_ids"])
    assert list(fused.state_dict()) == list(stock.state_dict())
    saved = {}
    for name, model in (("stock", stock), ("fused", fused)):
        model.save_pretrained(tmp_path / name)
        saved[name] = {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
    assert saved["fused"] == saved["stock"]


def test_signatures_are_the_stock_ones():
    stock, fused = pair("vit")
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize("selection", [True, 1, [0], [0, -1]])
def test_hidden_states_by_index_then_without_then_unfused(selection, ran):
    stock, fused = pair()
    wanted = run(stock, **text(), output_hidden_states=selection).hidden_states

    def check():
        found = run(fused, **text(), output_hidden_states=selection).hidden_states
        assert [each is None for each in found] == [each is None for each in wanted]
        for states, stock_states in zip(found, wanted, strict=True):
            if states is not None:
                assert_same(states, stock_states, MASK)

    check()
    ran.clear()
    assert_agree(stock, fused)
    assert (ran["layers"], ran["packings"]) == (LAYERS, 1)
    reloom.unfuse(fused)
    check()


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "tapas", "bloom"])
@pytest.mark.parametrize("output", ["attentions", "hidden_states"])
@pytest.mark.parametrize("from_config", [True, False])
def test_recorded_outputs(model_type, output, from_config):
    asked = {f"output_{output}": True}
    stock, fused = pair(model_type, attention="eager", **(asked if from_config else {}))
    found, wanted = (
        run(model, **text(), **({} if from_config else asked))[output] for model in (fused, stock)
    )
    assert len(found) >= LAYERS
    for each, stock_each in zip(found, wanted, strict=True):
        assert_same(each, stock_each, MASK if output == "hidden_states" else None)


def test_attentions_of_a_stack_that_does_not_pass_the_request_on():
    stock, fused = pair("yolos", attention="eager")
    pixels = torch.randn(2, 3, 16, 16)
    found, wanted = (run(model, pixels, output_attentions=True).attentions for model in (fused, stock))
    assert_same(torch.stack(found), torch.stack(wanted))


@pytest.mark.parametrize("path", ["encoder.layer.1", "encoder.layer.1.intermediate"])
def test_hooks_see_and_change_what_they_would_in_the_stock_model(path, ran):
    stock, fused = pair()
    seen = []

    def steer(module, arguments, output):
        seen.append(output.clone())
        return output.add_(torch.arange(output.shape[-1]) / 50)

    for model in (stock, fused):
        model.get_submodule(path).register_forward_hook(steer)
    ran.clear()
    assert_agree(stock, fused)
    assert_same(*seen, MASK)
    assert ran["layers"] >= LAYERS - 1


def test_a_layer_called_by_hand():
    stock, fused = pair()
    hidden = torch.randn(2, 5, stock.config.hidden_size)
    assert_same(run(fused.encoder.layer[0], hidden), run(stock.encoder.layer[0], hidden))


def test_modules_changed_after_fusing():
    stock, fused = pair()
    for model in (stock, fused):
        del model.encoder.layer[0]
        output = model.encoder.layer[1].output
        output.dense = nn.Sequential(output.dense, nn.Tanh())
        nn.utils.parametrize.register_parametrization(model.pooler.dense, "weight", nn.Tanh())
    assert_agree(stock, fused)
    assert_same(run(fused, **text()).pooler_output, run(stock, **text()).pooler_output)
    assert list(reloom.fusion_report(fused).left) == ["encoder.layer.1"]


def test_a_loop_that_does_something_else_is_an_error(monkeypatch):
    fused = pair()[1]

    def first_layer_only(self, hidden_states, **_):
        return self.layer[0](hidden_states)

    monkeypatch.setattr(type(fused.encoder), "forward", first_layer_only)
    with pytest.raises(reloom.ReloomError, match="one after another"):
        run(fused, **text())


@both_kinds
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_fused_and_independent(model_type, clone, ran):
    stock, fused = pair(model_type)
    run(fused, **text())
    copied = clone(fused)
    randomised(fused)
    ran.clear()
    assert_agree(stock, copied)
    assert ran["layers"] + ran["sdpa"] == LAYERS


@both_kinds
@pytest.mark.parametrize("how", ["load", "assign", "data"])
def test_new_weights_are_used(model_type, how):
    stock, fused = pair(model_type)
    run(fused, **text())
    randomised(stock)
    if how == "data":
        for parameter, new in zip(fused.parameters(), stock.parameters(), strict=True):
            parameter.data.copy_(new)
    else:
        fused.load_state_dict(copy.deepcopy(stock.state_dict()), assign=how == "assign")
    assert_agree(stock, fused)


@pytest.mark.parametrize("model_type", ["bert", "modernbert", "t5", "gemma3_text"])
def test_an_edit_of_a_norms_epsilon_counts(model_type):
    models = pair(model_type, "ForTextEncoding" if model_type == "t5" else "")
    norms = [name for name, module in models[0].named_modules() if type(module).__name__.endswith("Norm")]
    before = run(models[1], **text())[0]
    for name in norms[:5]:
        for norm in (model.get_submodule(name) for model in models):
            setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", 0.5)
        assert_agree(*models)
        after = run(models[1], **text())[0]
        assert (after - before).abs().max() > 1e-3, name
        before = after


def assert_as_accurate(found, wanted, exact):
    assert found.dtype == wanted.dtype
    error, stock_error = ((each.double() - exact)[MASK.bool()].norm() for each in (found, wanted))
    assert error <= 1.5 * stock_error + 1e-9


@pytest.mark.parametrize("model_type", ["bert", "t5", "roformer", "gpt_neo", "bloom", "llama"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, "autocast"])
def test_half_precision_is_as_accurate_as_stock(model_type, dtype):
    stock, fused = pair(model_type, "ForTextEncoding" if model_type == "t5" else "")
    exact = run(stock, **text())[0]
    run(fused, **text())
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        models = (fused, stock) if dtype == "autocast" else (fused.to(dtype), stock.to(dtype))
        assert_as_accurate(*(run(model, **text())[0] for model in models), exact)


@pytest.fixture
def onednn_with_float16(monkeypatch):
    """Stands in for oneDNN on a CPU with AVX-512 FP16, where it takes float16 but never two dtypes at once."""

    def plain(x, weight, bias, name, _, algorithm):
        activation = next(key for key, op in fast_linear._POST_OPS.items() if op == (name, [], algorithm))
        assert x.dtype is weight.dtype
        return fast_linear._portable(x, weight, bias, activation)

    ops = SimpleNamespace(_linear_pointwise=SimpleNamespace(default=plain))
    monkeypatch.setattr(torch.ops, "mkldnn", ops)
    monkeypatch.setattr(fast_linear, "_onednn_works", lambda dtype: True)


@pytest.mark.parametrize("onednn_takes_float16", [False, True])
def test_t5_in_float16_with_its_float32_linear(onednn_takes_float16, tmp_path, ran, request):
    if onednn_takes_float16:
        request.getfixturevalue("onednn_with_float16")
    exact = tiny("t5", "ForTextEncoding")
    exact.save_pretrained(tmp_path)
    stock = transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16)
    assert stock.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    fused = reloom.fuse(copy.deepcopy(stock))
    ran.clear()
    assert_as_accurate(*(run(model, **text())[0] for model in (fused, stock, exact)))
    assert ran["layers"] == LAYERS


def test_float64():
    stock, fused = pair()
    assert_agree(stock.double(), fused.double())


def test_fusing_before_the_weights_exist():
    stock = tiny("distilbert")
    fused = reloom.fuse(copy.deepcopy(stock).to("meta"))
    fused.load_state_dict(stock.state_dict(), assign=True)
    fused.embeddings.position_ids = stock.embeddings.position_ids
    assert_agree(stock, fused)


@pytest.mark.parametrize("model_type", ["bert", "gpt2", "gpt_neo", "llama"])
@pytest.mark.parametrize("mode", ["train", "eval", "checkpointing", "last parameters only"])
def test_gradients_are_exactly_the_stock_ones(model_type, mode):
    gradients = []
    for model in pair(model_type):
        model.train(mode in ("train", "checkpointing"))
        if mode == "checkpointing":
            model.gradient_checkpointing_enable()
        if mode == "last parameters only":
            for parameter in list(model.parameters())[:-8]:
                parameter.requires_grad_(False)
        torch.manual_seed(3)
        model(**text())[0][MASK.bool()].sin().sum().backward()
        gradients.append(
            {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        )
    assert gradients[0]
    # Frozen layers below the learned ones may run fused.
    tolerance = 1e-4 if mode == "last parameters only" else 0
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)


def test_gradients_reach_the_input_of_a_frozen_model(ran):
    stock, fused = (model.requires_grad_(False) for model in pair())
    embeddings = torch.randn(2, 5, stock.config.hidden_size, requires_grad=True)
    outputs = (model(inputs_embeds=embeddings)[0].sin().sum() for model in (stock, fused))
    assert torch.equal(*(torch.autograd.grad(output, embeddings)[0] for output in outputs))
    ran.clear()
    fused(**text())
    assert ran["layers"] == LAYERS


@both_kinds
def test_evaluating_between_training_steps(model_type):
    stock, fused = pair(model_type)
    for model in (stock, fused):
        run(model, **text())
        model.train()(**text())[0].sin().sum().backward()
        torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()
        model.eval()
    assert_agree(stock, fused)


def test_frozen_layers_in_a_stack_that_trains_and_drops_them():
    stock, fused = pair("bart", encoder_layerdrop=0.5, dropout=0.0, encoder_layers=8)
    for model in (stock, fused):
        model.encoder.train().layers.eval()
    assert_agree(stock.encoder, fused.encoder)


def test_dropout_switched_on_by_hand_is_applied():
    stock, fused = pair()
    for model in (stock, fused):
        model.encoder.layer[0].output.dropout.train()
    assert_agree(stock, fused)


@both_kinds
def test_threads(model_type):
    stock, fused = pair(model_type)
    masks = [MASK[start:, :length] for start in range(4) for length in (5, 9, 11, 13)]

    def states(job):
        index, mask = job
        with torch.inference_mode():
            return fused(**text(mask), output_hidden_states=index % 3 == 0)[0]

    with ThreadPoolExecutor(4) as pool:
        for mask, found in zip(masks, pool.map(states, enumerate(masks)), strict=True):
            assert_same(found, run(stock, **text(mask))[0], mask)


def test_compilers_see_the_stock_model():
    stock, fused = pair(num_hidden_layers=1)
    wanted = run(stock, **text())[0]
    assert_same(run(torch.compile(fused, fullgraph=True, backend="eager"), **text())[0], wanted)
    with torch.no_grad():
        exported = torch.export.export(fused, (), text()).module()
    assert_same(run(exported, **text())[0], wanted)


def test_a_model_that_is_its_own_stack_can_be_exported():
    stock, fused = pair("vit", num_hidden_layers=1)
    image = torch.randn(1, stock.config.num_channels, stock.config.image_size, stock.config.image_size)
    with torch.no_grad():
        exported = torch.export.export(fused, (image,)).module()
    assert_same(run(exported, image)[0], run(stock, image)[0])


@pytest.mark.parametrize("model_type", ["bert", "bloom"])
def test_dropout_alone_may_be_switched_on(model_type):
    """Monte Carlo dropout does this."""
    outputs = []
    for model in pair(model_type):
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.train().p = 0.3
        torch.manual_seed(0)
        outputs.append(run(model, torch.arange(3, 13)[None])[0])
    assert_same(*outputs)
