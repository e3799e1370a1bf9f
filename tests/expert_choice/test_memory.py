"""What the layer allocates, and that inference sees every change to its weights."""

import ctypes

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reloom.kernels.fast_linear import onednn_takes
from reloom.native.library import instruction_sets
from tests.expert_choice.reference import LARGE, error, inputs_for, make_layer, reference


class Sizes(TorchDispatchMode):
    """Notes the size of every tensor that an operation returns."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.seen += [leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        return result


@pytest.fixture(params=["native"] * bool(instruction_sets()) + ["torch"])
def each_path(request, monkeypatch):
    monkeypatch.setenv("RELOOM_KERNELS", request.param)


@pytest.mark.parametrize("sizes", [(24, 40, 8), (192, 352, 8)])
def test_no_tensor_is_larger_than_the_input(sizes):
    layer = make_layer(sizes)
    x, gate = inputs_for(layer, 24, 128, requires_grad=True)
    with Sizes() as tensors:
        layer(x, gate).sum().backward()
        with torch.no_grad():
            layer.eval()(x, gate)
    assert max(tensors.seen) == x.nbytes


@pytest.mark.skipif(not onednn_takes(torch.ones(1)), reason="needs oneDNN")
def test_a_gradients_memory_is_reused_only_once_nothing_views_it():
    layer = make_layer(LARGE)

    def gradient():
        layer.zero_grad()
        layer(*inputs_for(layer)).sum().backward()
        return layer.bmm_weight0.grad

    held = gradient()[0]
    values = held.clone()
    address = gradient().data_ptr()
    assert address != held.data_ptr() and gradient().data_ptr() == address
    assert torch.equal(held, values)


def take_a_step(layer):
    layer.bmm_weight0.grad = torch.randn_like(layer.bmm_weight0)
    torch.optim.AdamW([layer.bmm_weight0], lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        take_a_step,
        lambda layer: layer.load_state_dict(make_layer(LARGE, seed=1).state_dict()),
        lambda layer: layer.load_state_dict(make_layer(LARGE, seed=1).state_dict(), assign=True),
        lambda layer: layer.bmm_weight1[1, 100, 50].add_(100),
        lambda layer: layer.bmm_weight1.data[2].mul_(2),
        lambda layer: layer.bmm_weight1.data[1, 100, 50].add_(100),
        lambda layer: layer.bmm_weight1.detach().numpy()[1, 100, 50:51].fill(100),
        lambda layer: layer.bmm_bias0.data.add_(1),
        lambda layer: layer.reset_parameters(),
    ],
)
@torch.no_grad()
def test_inference_follows_changes_to_the_weights(change, each_path):
    layer = make_layer(LARGE).eval()
    x, gate = inputs_for(layer, 4, 64)
    before = layer(x, gate)
    change(layer)
    wanted = reference(layer, x, gate)
    assert error(layer(x, gate), wanted) < 5e-6 and error(before, wanted) > 0.01


@torch.no_grad()
def test_inference_sees_a_write_through_an_earlier_raw_pointer(each_path):
    layer = make_layer(LARGE).eval()
    value = ctypes.c_float.from_address(layer.bmm_weight1[1, 100, 50].data_ptr())
    x, gate = inputs_for(layer, 4, 64)
    before = layer(x, gate)
    value.value += 100
    wanted = reference(layer, x, gate)
    assert error(layer(x, gate), wanted) < 5e-6 and error(before, wanted) > 0.01
