"""The native kernels, on each instruction set that this CPU has.

tests/frameworks/kernels runs this file again under AddressSanitizer, and its NEON twin under qemu.
"""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import reloom
from reloom.kernels import int8, launch, native_linear
from reloom.kernels.choice import library_for
from reloom.kernels.fast_linear import ACTIVATIONS
from reloom.kernels.operands import ADD_PAIRS, copied_bytes
from reloom.native.library import Unsupported, instruction_sets
from tests.fusion.tiny import LAYERS, assert_same, needs_kernels, pair, run, text, tiny

pytestmark = needs_kernels


@pytest.fixture(params=instruction_sets())
def library(request, monkeypatch, ran):
    monkeypatch.setenv("RELOOM_KERNELS", request.param)
    torch.manual_seed(0)
    return library_for(request.param)


def error(found, wanted):
    return float((found.double() - wanted).norm() / wanted.norm())


# Rows on both sides of a strip and of a tile; inputs past an int8 block and past the blocking of the depth.
SIZES = [
    (1, 2, 1),
    (1, 4, 30),
    (6, 12, 7),
    (3, 44, 48),
    (11, 20, 400),
    (17, 130, 25),
    (28, 36, 26),
    (33, 800, 13),
    (64, 38, 97),
    (150, 3204, 9),
    (530, 10, 200),
]


@pytest.mark.parametrize(
    ("dtype", "precision", "bound"),
    [(torch.float32, None, 1e-6), (torch.bfloat16, None, 4e-3), (torch.float32, "int8", 1.3e-2)],
)
def test_products(library, dtype, precision, bound):
    for rows, inputs, outputs in SIZES:
        inputs += dtype is torch.float32 and rows == 17
        x, weight, bias = (
            torch.randn(size).to(dtype) for size in ((rows, inputs), (outputs, inputs), outputs)
        )
        wanted = F.linear(x.double(), weight.double(), bias.double())
        found = native_linear.linear(library, x, weight, bias, precision)
        assert found.dtype is dtype and error(found, wanted) < bound
        strided = native_linear.linear(
            library, x.T.contiguous().T, weight.T.contiguous(), bias, precision, True
        )
        assert torch.equal(strided, found) if precision else error(strided, wanted) < bound


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transposed_weight_is_read_in_place(library, dtype):
    """Sums of small integers are exact in any order."""
    # Few rows stream the weight if its sizes are even enough, and more rows turn whole and partial squares of it.
    steps = torch.tensor([[1, 8, 16], [1, 2, 1], [4, 8, 16]]).repeat(8, 1)
    drawn = torch.stack([torch.randint(1, most, (len(steps),)) for most in (18, 110, 50)], dim=1) * steps
    for rows, inputs, outputs in (*SIZES, (12, 8, 8000), (20, 420, 790), *drawn.tolist()):
        x, weight, bias = (
            torch.randint(-3, 4, size).to(dtype) for size in ((rows, inputs), (inputs, outputs), (outputs,))
        )
        wanted = torch.addmm(bias.double(), x.double(), weight.double()).to(dtype)
        assert torch.equal(native_linear.linear(library, x, weight, bias, None, True), wanted)
        assert not copied_bytes(weight)


def test_int8_spares_an_input_whose_column_stands_out(library):
    x, weight = torch.randn(19, 300), torch.randn(50, 300)
    x[:, [7, 9, 290]] *= 300
    weight[:, [7, 9, 290]] *= 4
    wanted = x.double() @ weight.double().T
    assert error(native_linear.linear(library, x, weight, None, "int8"), wanted) < 2e-4


def test_int8_spares_a_feature_whose_gain_stands_out(library):
    """The weights all but ignore the feature, so rounding it with the others would drown them."""
    stock = tiny("modernbert")
    for name, values in stock.state_dict().items():
        if name.endswith("mlp_norm.weight"):
            values[5] = 300
        if name.endswith("mlp.Wi.weight"):
            values[:, 5] /= 300
    fused = reloom.fuse(copy.deepcopy(stock), precision="int8")
    found, wanted = (run(each, **text())[0] for each in (fused, stock))
    assert 1e-4 < error(found, wanted.double()) < 2e-2


def test_int8_is_exact_on_values_that_it_can_hold(library, monkeypatch):
    monkeypatch.setattr(
        int8, "outliers_by_column", lambda weight: ()
    )  # They would take the columns of 127 away.
    x, weight = (torch.randint(-127, 128, size).float() for size in ((21, 300), (11, 300)))
    x[:, ::128], x[:, 1::128], weight[:, ::128] = 127, -127, 127
    x[0, 2:], weight[0], weight[1] = 127, 127, -127  # the largest sums
    x[0, 1::128] = -127
    if library.name in ADD_PAIRS:
        weight[:, 1::2] *= weight[:, ::2] * weight[:, 1::2] < 0
    assert (
        error(native_linear.linear(library, x, weight, None, "int8"), x.double() @ weight.double().T) < 1e-6
    )


def test_int8_does_not_saturate_on_large_neighbours(library):
    x, weight = torch.ones(3, 256), torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    x[:, ::128] = -1
    assert (
        error(native_linear.linear(library, x, weight, None, "int8"), x.double() @ weight.double().T) < 1e-2
    )


@pytest.mark.parametrize("precision", [None, "bf16", "int8"])
def test_a_nan_reaches_its_own_row_and_no_other(library, precision):
    x, weight = torch.randn(20, 40), torch.randn(9, 40)
    x[3, 17], x[5], x[6] = math.nan, 0, 7
    found = native_linear.linear(library, x, weight, None, precision)
    assert (
        found.isnan().any(dim=1).tolist() == found.isnan().all(dim=1).tolist() == [i == 3 for i in range(20)]
    )
    assert error(found[4:], (x[4:] @ weight.T).double()) < 2e-2


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(library, activation):
    x = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([-1e30, -300, 0, 300, 1e10, math.nan])])
    ones = torch.ones(1, 1, 1), None
    found = native_linear.mlps(library, x.view(1, -1, 1), ones, ones, activation).flatten()
    wanted = ACTIVATIONS[activation](x.double())
    torch.testing.assert_close(found.double(), wanted, atol=3e-7, rtol=3e-7, equal_nan=True)


def test_sizes_that_do_not_fit_never_reach_the_kernels(library, ran):
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    for arguments in (x[:, :7], weight, None), (x, weight, torch.ones(4)), (x, weight.double(), None):
        with pytest.raises(Unsupported):
            native_linear.linear(library, *arguments)
    assert not ran["native"]


def padded(*lengths, side="right"):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return mask if side == "right" else mask.flip(1)


STACKS = {
    "bert": {},
    "t5": {"head": "ForTextEncoding", "feed_forward_proj": "gated-gelu"},
    "roformer": {},
    "modernbert": {},
    "deberta-v2": {},
    "gemma3_text": {},
}


@pytest.fixture(scope="module", params=STACKS)
def stack(request):
    """Sequences that start at odd lanes, and one longer than an attention task."""
    longer = {} if request.param == "t5" else {"max_position_embeddings": 300}
    stock, fused = pair(request.param, **STACKS[request.param], **longer)
    inputs = text(padded(3, 17, 1, 270, 64, 35))
    return fused, inputs, run(stock, **inputs)[0]


def test_stacks(stack, library, ran, monkeypatch):
    fused, inputs, wanted = stack
    ran.clear()
    found = run(fused, **inputs)[0]
    assert_same(found, wanted, inputs["attention_mask"])
    assert ran["layers"] == LAYERS and not ran["onednn"]

    monkeypatch.setattr(launch, "TOKENS_PER_THREAD", 10)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert_same(run(fused, **inputs)[0], wanted, inputs["attention_mask"])


def test_modernberts_first_layers_are_not_rounded_to_int8():
    stock, fused = pair("modernbert")
    reloom.fuse(fused, precision="int8")
    found, wanted = (run(each, **text(), output_hidden_states=True).hidden_states for each in (fused, stock))
    assert [error(*states) > 1e-4 for states in zip(found, wanted, strict=True)] == [
        False,
        False,
        False,
        True,
    ]


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_stacks_in_lower_precision(library, model_type):
    stock, fused = pair(model_type)
    inputs = text(padded(9, 40, 23))
    real = inputs["attention_mask"].bool()
    wanted = run(stock, **inputs)[0][real].double()
    rounds = {"int8": True, "bf16": library.has_fast_bfloat16}
    for precision, bound in ("int8", 4e-2), ("bf16", 1.5e-2):
        found = run(reloom.fuse(fused, precision=precision), **inputs)[0]
        assert found.dtype is torch.float32 and error(found[real], wanted) < bound
        assert (error(found[real], wanted) > 1e-4) == rounds[precision]
        assert ("is ignored" in reloom.fusion_report(fused).kernels) != rounds[precision]
    halved = reloom.fuse(copy.deepcopy(stock).bfloat16())
    stock_error = error(run(stock.bfloat16(), **inputs)[0][real], wanted)
    assert error(run(halved, **inputs)[0][real], wanted) < 1.2 * stock_error


# Attention is rounded only for heads and sequences that are this large.
WIDE_HEADS = {"hidden_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 300}
ATTENTIONS = {
    "bert": ({"num_attention_heads": 1}, (3, 270, 33)),
    "modernbert": ({"local_attention": 24, "num_hidden_layers": 2}, (37, 130)),
    "qwen3": ({"head_dim": 32}, (70, 35)),
    "mpnet": ({}, (47, 32)),
    "deberta-v2": ({}, (40, 33)),
}


def errors_in_bfloat16(model_type, monkeypatch):
    settings, lengths = ATTENTIONS[model_type]
    stock, fused = pair(model_type, **WIDE_HEADS | settings, skip_padding=model_type == "bert")
    inputs = text(padded(*lengths))
    real = inputs["attention_mask"].bool() | (model_type != "bert")
    wanted = run(stock, **inputs)[0][real].double()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    found = run(reloom.fuse(fused, precision="bf16", skip_padding=model_type == "bert"), **inputs)[0][real]
    return (found - wanted).norm(dim=1) / wanted.norm(dim=1)


def assert_attends_in_bfloat16(model_type, monkeypatch):
    errors = errors_in_bfloat16(model_type, monkeypatch)
    assert 1e-4 < errors.mean() < 1e-2 and errors.max() < 3e-2


@pytest.mark.parametrize("model_type", ATTENTIONS)
def test_attention_is_rounded_only_where_bfloat16_is_fast(library, model_type, monkeypatch):
    if library.has_fast_bfloat16:
        assert_attends_in_bfloat16(model_type, monkeypatch)
    else:
        assert errors_in_bfloat16(model_type, monkeypatch).max() < 1e-5


def test_a_nan_stays_in_its_own_sequence(library):
    stock, fused = pair()
    hidden = torch.randn(3, 5, stock.config.hidden_size)
    hidden[1, 2, 7] = math.nan
    found, wanted = (run(model.encoder, hidden)[0] for model in (fused, stock))
    assert found[1].isnan().all()
    assert_same(found[::2], wanted[::2])
