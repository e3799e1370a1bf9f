"""Gradients, precisions, compilation and devices."""

import runpy
from pathlib import Path

import pytest
import torch

from reloom.nn import expert_choice_moe
from tests.expert_choice.reference import (
    ACTIVATIONS,
    LARGE,
    SMALL,
    assert_all_near,
    error,
    inputs_for,
    make_layer,
    mask_of,
    reference,
    reference_results,
    results,
)

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])


@on_each_device
@pytest.mark.parametrize("act_type", ACTIVATIONS)
@pytest.mark.parametrize("masked", [False, True])
def test_gradcheck(device, act_type, masked):
    layer = make_layer((3, 4, 2), dtype=torch.float64, device=device)
    tensors = (*inputs_for(layer, 2, 5, requires_grad=True), *layer.parameters())
    mask = mask_of([5, 2], 5).to(device) if masked else None

    def function(*tensors):
        return expert_choice_moe(*tensors, act_type, capacity=3, mask=mask)

    assert torch.autograd.gradcheck(function, tensors)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


@on_each_device
@pytest.mark.parametrize("sizes", [SMALL, LARGE])
@pytest.mark.parametrize("options", [{}, {"act_type": "silu", "bias": False, "residual": False}])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 5e-6), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)]
)
def test_gradients_are_those_of_the_loop(device, sizes, options, dtype, tolerance):
    layer = make_layer(sizes, dtype=dtype, device=device, **options)
    arguments = (*inputs_for(layer, 3, 80, requires_grad=True), mask_of([80, 17, 50], 80).to(device))
    wanted = reference_results(layer, *arguments)
    for training in True, False:
        assert_all_near(results(layer.train(training), layer, *arguments), wanted, tolerance)


def test_second_derivatives_at_full_size():
    layer = make_layer(LARGE)
    x, gate = inputs_for(layer, requires_grad=True)

    def of_penalty(y):
        (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, gate, *layer.parameters()])

    assert_all_near(of_penalty(layer(x, gate)), of_penalty(reference(layer, x, gate)), 1e-5)


@pytest.mark.parametrize("learner", ["x", "gate", "bmm_bias0", "bmm_weight1"])
def test_one_tensor_learns_while_the_rest_are_frozen(learner):
    layer = make_layer(LARGE).eval().requires_grad_(False)
    x, gate = inputs_for(layer)
    tensor = {"x": x, "gate": gate, **dict(layer.named_parameters())}[learner].requires_grad_()
    got, wanted = (
        torch.autograd.grad(y.square().sum(), tensor) for y in (layer(x, gate), reference(layer, x, gate))
    )
    assert_all_near(got, wanted, 5e-6)


def test_per_sample_gradients_by_torch_func():
    layer = make_layer(LARGE)
    x, gate = inputs_for(layer)

    def loss(parameters, x, gate):
        return torch.func.functional_call(layer, parameters, (x[None], gate[None])).square().sum()

    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(dict(layer.named_parameters()), x, gate)
    wanted = torch.autograd.grad(reference(layer, x[1:], gate[1:]).square().sum(), [*layer.parameters()])
    assert_all_near([gradients[1] for gradients in each.values()], wanted, 5e-6)


def test_vmap_over_the_gate_alone():
    layer = make_layer()
    x, gate = inputs_for(layer)
    each = torch.func.vmap(layer, (None, 0))(x, torch.stack([gate, -gate]))
    assert_all_near(each, [reference(layer, x, gate), reference(layer, x, -gate)], 5e-6)


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_multiplies_in_low_precision_and_keeps_the_inputs_dtype(device, dtype):
    layer = make_layer(LARGE, device=device)
    x, gate = (tensor.to(dtype).requires_grad_() for tensor in inputs_for(layer))
    got = results(torch.autocast(device, torch.bfloat16)(layer.forward), layer, x, gate)
    wanted = reference_results(layer, x, gate)
    assert [tensor.dtype for tensor in got] == [dtype] * 3 + [torch.float32] * 4
    assert_all_near(got, wanted, 3e-2)
    assert error(got[0], wanted[0]) > 1e-4


@on_each_device
@pytest.mark.parametrize("masked", [False, True])
def test_one_compiled_graph_serves_every_length(device, masked):
    torch.compiler.reset()
    layer = make_layer(LARGE, device=device)
    backend = "aot_eager" if device == "cpu" else "inductor"  # compiling C++ takes most of a minute
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in [80, 17], [33, 100, 64, 16]:
            mask = mask_of(lengths, max(lengths)).to(device) if masked else None
            arguments = (*inputs_for(layer, len(lengths), max(lengths), requires_grad=True), mask)
            assert_all_near(results(compiled, layer, *arguments), reference_results(layer, *arguments), 5e-6)


@on_each_device
@pytest.mark.parametrize("sizes", [SMALL, LARGE])
def test_repeated_runs_agree_to_the_bit_when_all_experts_share_tokens(device, sizes):
    layer = make_layer(sizes, capacity=64, device=device)
    arguments = inputs_for(layer, 4, 64, requires_grad=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        first, second = (results(layer, layer, *arguments) for _ in range(2))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, first, second))


@pytest.mark.thorough
def test_the_example_learns():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_expert_choice.py"))
    losses = example["train"](steps=120)
    assert losses[-1] < losses[0] / 4
