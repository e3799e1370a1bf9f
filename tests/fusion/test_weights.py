"""No edit of a weight goes unseen, on any path, and only `precision` keeps a copy."""

import copy
import ctypes

import pytest
import torch
import transformers

import reloom
from reloom.kernels import private, tensor_words, weight_changes
from reloom.kernels.choice import library_for
from reloom.kernels.operands import copied_bytes
from reloom.kernels.watch_list import WatchList
from tests.fusion.tiny import HAS_KERNELS, assert_agree, needs_kernels, pair, run, text, tiny

PATHS = [("torch", None), *([("native", None), ("native", "int8")] if HAS_KERNELS else [])]


def through_an_old_array(weight):
    array = weight.detach().numpy()
    yield
    array[7, 5] += 3


def through_a_new_array(weight):
    yield
    weight.detach().numpy()[7, 5] += 3


def through_data(weight):
    yield
    weight.data[7, 5] += 3


def through_an_old_alias(weight):
    alias = weight.data
    yield
    alias[7, 5] += 3


def through_an_old_pointer(weight):
    weight.data = weight.data.clone()  # A pointer into a mapped file would not outlive the first copy.
    value = ctypes.c_float.from_address(weight.data_ptr() + 4 * 341)
    yield
    value.value += 3


def through_an_old_dlpack_view(weight):
    view = torch.from_dlpack(weight.detach())
    yield
    view[7, 5] += 3


def through_a_new_dlpack_view(weight):
    yield
    torch.from_dlpack(weight.detach())[7, 5] += 3


def by_swapping_rows(weight):
    array = weight.detach().numpy()
    yield
    array[[2, 3]] = array[[3, 2]]


def by_transposing(weight):
    yield
    weight.data = weight.data.T


EDITS = [
    through_an_old_array,
    through_a_new_array,
    through_data,
    through_an_old_alias,
    through_an_old_pointer,
    through_an_old_dlpack_view,
    through_a_new_dlpack_view,
    by_swapping_rows,
    by_transposing,
]
WEIGHTS = {"bert": "encoder.layer.1.attention.output.dense.weight", "gpt2": "h.1.attn.c_proj.weight"}


@pytest.fixture(scope="module", params=WEIGHTS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny(request.param).save_pretrained(folder)
    return folder, WEIGHTS[request.param]


@pytest.mark.parametrize(("path", "precision"), PATHS)
@pytest.mark.parametrize("mapped", [True, False])
def test_edits(saved, mapped, path, precision, monkeypatch):
    monkeypatch.setenv("RELOOM_KERNELS", path)
    for edit in EDITS:
        model = transformers.AutoModel.from_pretrained(saved[0])
        model = reloom.fuse(model if mapped else copy.deepcopy(model), precision=precision)
        steps = edit(model.get_parameter(saved[1]))
        next(steps)
        before = run(model, **text())[0]
        next(steps, None)
        after = run(model, **text())[0]
        assert (after - before).abs().max() > 1e-2, edit
        assert torch.equal(after, run(copy.deepcopy(model), **text())[0]), edit


@needs_kernels
def test_unchanged_weights_are_neither_read_nor_converted_again(saved, monkeypatch):
    model = reloom.fuse(transformers.AutoModel.from_pretrained(saved[0]), precision="int8")
    with torch.inference_mode():
        model(**text())
    checksum = weight_changes._checksum
    monkeypatch.setattr(weight_changes, "_checksum", None)
    monkeypatch.setattr("reloom.kernels.int8.rounded", None)
    run(model, **text())
    monkeypatch.setattr(weight_changes, "_checksum", checksum)
    model.get_parameter(saved[1]).data_ptr()  # may write, but does not
    run(model, **text())
    model(**text())[0].sum().backward()  # moving them out of the file left them trainable
    assert model.get_parameter(saved[1]).grad is not None


@pytest.mark.parametrize("is_buffer", [False, True])
@pytest.mark.parametrize(
    ("model_type", "path"), [("bert", "encoder.layer.1.output.dense"), ("qwen3", "layers.1.input_layernorm")]
)
def test_a_weight_that_is_no_parameter_may_be_replaced(model_type, path, is_buffer):
    """FSDP and hypernetworks set such weights before each call."""
    models = pair(model_type)
    for model in models:
        module = model.get_submodule(path)
        first = module.weight.detach().clone()
        del module.weight
        module.register_buffer("weight", first) if is_buffer else setattr(module, "weight", first)
        run(model, **text())
        module.weight = first.flip(0)
    assert_agree(*models)


def viewed_through_dlpack(weight):
    return torch.from_dlpack(weight.requires_grad_(False)).view(-1)


def viewed_by_pointer(weight):
    return (ctypes.c_float * weight.numel()).from_address(weight.data_ptr())


@pytest.mark.parametrize("model_type", WEIGHTS)
@pytest.mark.parametrize(
    ("path", "precision", "view"),
    [(*each, viewed_by_pointer if each[1] is None else viewed_through_dlpack) for each in PATHS],
)
def test_one_value_of_a_large_weight_is_seen_at_once(model_type, path, precision, view, monkeypatch):
    monkeypatch.setenv("RELOOM_KERNELS", path)
    model = tiny(model_type, hidden_size=192, num_hidden_layers=2)
    values = view(model.get_parameter(WEIGHTS[model_type]))
    before = run(reloom.fuse(model, precision=precision), **text())[0]
    values[20_001] += 3
    after = run(model, **text())[0]
    assert (after - before).abs().max() > 1e-2
    assert torch.equal(after, run(copy.deepcopy(model), **text())[0])
    assert ("checked whole" in reloom.fusion_report(model).kernels) == bool(precision)
    del values
    assert "checked whole" not in reloom.fusion_report(model).kernels


@needs_kernels
def test_in_int8_a_later_view_or_pointer_is_seen_at_once():
    model = reloom.fuse(tiny(hidden_size=192, num_hidden_layers=2), precision="int8")
    weight = model.get_parameter(WEIGHTS["bert"])
    run(model, **text())
    viewed_by_pointer(weight)[9_001] += 3
    assert torch.equal(run(model, **text())[0], run(copy.deepcopy(model), **text())[0])
    values = viewed_through_dlpack(weight)
    run(model, **text())
    values[20_001] += 3
    assert torch.equal(run(model, **text())[0], run(copy.deepcopy(model), **text())[0])


@needs_kernels
def test_in_int8_a_small_write_through_a_raw_pointer_ends_in_an_error():
    model, ids = tiny(hidden_size=192, num_hidden_layers=2), torch.tensor([[5]])
    values = viewed_by_pointer(model.get_parameter(WEIGHTS["bert"]))
    run(reloom.fuse(model, precision="int8"), ids)
    values[20_001] += 3
    with pytest.raises(reloom.ReloomError, match="raw pointer"):
        [run(model, ids) for _ in range(weight_changes.STRIPES)]
    assert torch.equal(run(model, ids)[0], run(copy.deepcopy(model), ids)[0])


@needs_kernels
@pytest.mark.parametrize("finds_the_words", [True, False])
def test_each_change_of_a_parameters_form_or_memory_is_seen(finds_the_words, monkeypatch):
    if not finds_the_words:
        monkeypatch.setattr(tensor_words, "_layout", lambda: None)
    holder = {"weight": torch.nn.Parameter(torch.zeros(100)[:36].view(6, 6))}
    for change in (
        lambda x: setattr(x, "data", x.data.T),
        lambda x: setattr(x, "data", x.data[:5]),
        lambda x: setattr(x, "data", x.data.as_strided(x.shape, x.stride(), 1)),
        lambda x: setattr(x, "data", x.data[..., None]),
        lambda x: setattr(x.requires_grad_(False), "data", x.data.view(torch.int32)),
        lambda x: x.untyped_storage().resize_(1 << 20),
        lambda x: x.share_memory_(),
        lambda x: torch.utils.swap_tensors(x, torch.nn.Parameter(x.clone(), requires_grad=False)),
        lambda x: holder.update(weight=x.clone()),
    ):
        watched = WatchList(library_for(None))
        watched.tensor(holder, "weight", with_mark=False)
        assert watched.holds() == finds_the_words
        change(holder["weight"])
        assert not watched.holds()


@needs_kernels
@pytest.mark.parametrize("count", [1, 16384])
def test_a_large_weight_that_is_written_unannounced(count):
    """A write of 64 KiB is seen at once. A smaller one ends in an error, and after that is seen at once too."""
    weights = [torch.randn(6000, 257) for _ in range(3)]
    values = (ctypes.c_float * weights[1].numel()).from_address(weights[1].data_ptr())
    audit = weight_changes.Audit([weight_changes.record_of(each) for each in weights])
    assert all(audit.passes(weights) for _ in range(weight_changes.STRIPES))
    values[-count:] = [2.0] * count
    if count > 1:
        assert not audit.passes(weights)
    else:
        with pytest.raises(reloom.ReloomError, match="raw pointer"):
            [audit.passes(weights) for _ in range(weight_changes.STRIPES)]
    before = weight_changes.stamp_of(weights[1])
    values[5000] += 1
    assert weight_changes.stamp_of(weights[1]) != before


@needs_kernels
def test_two_users_of_a_weight_both_see_an_edit():
    weight = torch.ones(4, 4)
    first = weight_changes.stamp_of(weight)
    weight.data[1, 1] = 2
    assert (
        weight_changes.stamp_of(weight[:2])
        != first
        != weight_changes.stamp_of(weight)
        == weight_changes.stamp_of(weight)
    )


def test_a_torch_without_copy_on_write_falls_back_to_checksums(monkeypatch):
    monkeypatch.setattr(private, "_is_copy_on_write", None)
    weight = torch.ones(4, 4)
    first = weight_changes.stamp_of(weight)
    assert weight_changes.stamp_of(weight) == first
    weight.data[1, 1] = 2
    assert weight_changes.stamp_of(weight) != first


@needs_kernels
@pytest.mark.parametrize(("precision", "share"), [(None, 0), ("int8", 0.35)])
def test_what_the_native_kernels_copy(precision, share):
    fused = reloom.fuse(pair("qwen3")[1], precision=precision)
    cache = run(fused, **text(torch.ones(2, 5).long())).cache
    run(fused, torch.ones(2, 1).long(), cache=cache)  # by its operators, this time
    weights = [each.weight for each in fused.modules() if isinstance(each, torch.nn.Linear)]
    assert sum(map(copied_bytes, weights)) == pytest.approx(
        share * sum(each.nbytes for each in weights), rel=0.1
    )
    reloom.unfuse(fused)
    assert not any(map(copied_bytes, weights))
