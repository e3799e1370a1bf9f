import pytest
import torch
import torch.nn.functional as F

from reloom.kernels import fast_linear
from reloom.kernels.fast_linear import MAX_ROWS, FastLinear, kernel_rows

needs_onednn = pytest.mark.skipif(
    not fast_linear._onednn_works(torch.float32), reason="this torch has no oneDNN linear"
)
REFERENCE = {
    None: lambda y: y,
    "gelu": lambda y: y * (1 + torch.erf(y / 2**0.5)) / 2,
    "gelu_tanh": lambda y: y * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2,
    "relu": lambda y: y.clamp(min=0),
    "silu": lambda y: y * y.sigmoid(),
}


@pytest.fixture(autouse=True)
def small_products_count(monkeypatch):
    monkeypatch.setattr(fast_linear, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(fast_linear, "FEW_ROWS", range(1, 2 * MAX_ROWS))
    torch.manual_seed(0)


@pytest.fixture
def onednn_calls(monkeypatch):
    calls, original = [], fast_linear.onednn_linear
    monkeypatch.setattr(fast_linear, "onednn_linear", lambda *given: calls.append(1) or original(*given))
    return calls


def assert_linear(linear, x, weight, bias=None):
    torch.testing.assert_close(linear(x, weight, bias), F.linear(x, weight, bias), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("onednn", [pytest.param(True, marks=needs_onednn), False])
@pytest.mark.parametrize("activation", REFERENCE)
@pytest.mark.parametrize("shape", [(), (1,), (16,), (37,), (2, 8), (3, 7), (2, MAX_ROWS // 2 + 5)])
def test_matches_float64(monkeypatch, onednn, activation, shape, onednn_calls):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    x, weight, bias = torch.randn(*shape, 24), torch.randn(40, 24) / 3, torch.randn(40)
    wanted = REFERENCE[activation](F.linear(x.double(), weight.double(), bias.double()))
    linear = FastLinear(activation)
    for add in (None, torch.randn(*shape, 40), torch.randn(*shape, 80)[..., ::2], torch.randn(40)):
        found = linear(x, weight, bias, add)
        torch.testing.assert_close(found.double(), wanted if add is None else wanted + add, atol=1e-5, rtol=0)
    assert bool(onednn_calls) == onednn


def test_operands_with_gaps():
    x, weight, bias = torch.randn(9, 48)[:, :24], torch.randn(24, 40).T, torch.randn(80)[::2]
    for own in (weight, None), (weight.contiguous(), bias), (weight.contiguous(), bias.contiguous()):
        assert_linear(FastLinear(), x, *own)


@pytest.mark.parametrize("learned", range(4))
def test_gradients_reach_every_argument(learned):
    x, weight, bias, add = arguments = [torch.randn(size) for size in ((4, 24), (40, 24), (40,), (4, 40))]
    arguments[learned].requires_grad_()
    found = FastLinear("gelu")(x, weight, bias, add)
    wanted = F.gelu(F.linear(x, weight, bias)) + add
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), arguments[learned]) for y in (found, wanted)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes(dtype):
    x, weight = torch.randn(11, 24, dtype=dtype), torch.randn(40, 24, dtype=dtype)
    torch.testing.assert_close(FastLinear()(x, weight), F.linear(x, weight))


def test_autocast_and_transforms_see_ordinary_ops(onednn_calls):
    x, weight, linear = torch.randn(4, 24), torch.randn(40, 24), FastLinear()
    with torch.autocast("cpu"):
        assert linear(x, weight).dtype == torch.bfloat16
    for transformed in (
        torch.vmap(lambda x: linear(x, weight)),
        torch.compile(lambda x: linear(x, weight), fullgraph=True, backend="eager"),
    ):
        torch.testing.assert_close(transformed(x), x @ weight.T)
    assert not onednn_calls


def test_empty_and_misshapen_inputs_behave_as_in_torch():
    assert FastLinear()(torch.randn(0, 24), torch.randn(40, 24)).shape == (0, 40)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        FastLinear()(torch.randn(4, 23), torch.randn(40, 24))


def test_a_torch_without_the_private_ops(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(fast_linear, "_onednn_works", fast_linear._onednn_works.__wrapped__)
    linear = FastLinear()
    assert_linear(linear, torch.randn(4, 24), torch.randn(40, 24))


def test_row_counts_are_few_and_waste_little():
    counts = {kernel_rows(rows) for rows in range(1, MAX_ROWS + 1)}
    assert len(counts) == 98
    assert all(kernel_rows(count) == count for count in counts)
    assert all(rows <= kernel_rows(rows) <= rows * 1.0625 for rows in range(256, MAX_ROWS + 1))


@pytest.mark.parametrize("rows", [4, 37])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_a_product_adds_another_dtype_as_torch_does(rows, dtype):
    x, weight, add = torch.randn(rows, 24), torch.randn(40, 24), torch.randn(rows, 40).to(dtype)
    found = FastLinear()(x, weight, add=add)
    torch.testing.assert_close(found, F.linear(x, weight) + add, atol=1e-5, rtol=0)
