"""The kernels for AVX-512 and AMX, built against the plain C of emulated/immintrin.h."""

import copy
import ctypes
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import reloom
from reloom.kernels import choice, int8, native_linear
from reloom.native import build, library
from reloom.nn import ExpertChoiceMoE
from tests.fusion.test_kernels import ATTENTIONS, WIDE_HEADS, assert_attends_in_bfloat16, error, padded
from tests.fusion.tiny import assert_agree, needs_kernels, pair, run

pytestmark = needs_kernels
FLAGS = (
    "-shared -O0 -w -Wno-psabi -DEMULATED -D__AVX512F__ -D__AVX512VNNI__ -D__AVX512BF16__"
    f" -I{Path(__file__).with_name('emulated')}"
)


def emulated(folder, flags=""):
    build.compile_to(folder / "kernels.so", build.kernel_sources(), f"{FLAGS} {flags}")
    return ctypes.CDLL(str(folder / "kernels.so"))


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    return emulated(tmp_path_factory.mktemp("amx"), "-D__AMX_TILE__")


@pytest.fixture(scope="module")
def without_tiles(tmp_path_factory):
    return emulated(tmp_path_factory.mktemp("avx512"))


@pytest.fixture
def tile_products(kernels):
    count = ctypes.c_int.in_dll(kernels, "tile_products")
    count.value = 0
    return count


@pytest.fixture
def amx(kernels, ran, monkeypatch):
    bound = library.bind("amx", kernels)
    monkeypatch.setattr(choice, "_load", lambda name: bound)
    monkeypatch.setenv(choice.VARIABLE, "native")
    torch.manual_seed(0)
    return bound


# Each of the three sizes falls short of a tile, fills one or two, and leaves a rest. The last is past the blocking.
@pytest.mark.parametrize(
    "size", [(1, 128, 16), (17, 256, 48), (40, 160, 37), (150, 128, 32), (5, 30, 9), (20, 3330, 33)]
)
def test_products(size, amx, tile_products, monkeypatch):
    rows, inputs, outputs = size
    x, weight, bias = (torch.randn(each) for each in ((rows, inputs), (outputs, inputs), outputs))
    rounded = F.linear(x.bfloat16().double(), weight.bfloat16().double(), bias.double())
    assert error(native_linear.linear(amx, x, weight, bias, "bf16"), rounded) < 1e-6
    assert bool(tile_products.value) == (inputs > 30)

    halves = x.bfloat16(), weight.bfloat16().T.contiguous()
    wanted = halves[0].double() @ halves[1].double()
    assert error(native_linear.linear(amx, *halves, None, None, True), wanted) < 4e-3
    assert (
        error(
            native_linear.linear(amx, x, weight.T.contiguous(), None, None, True),
            x.double() @ weight.double().T,
        )
        < 1e-6
    )

    tile_products.value = 0
    monkeypatch.setattr(int8, "outliers_by_column", lambda weight: (5, 20))
    x, weight = (torch.randint(-127, 128, each.shape).float() for each in (x, weight))
    x[:, ::128], x[:, 1::128], weight[:, ::128] = 127, -127, 127
    weight *= torch.rand(outputs, 1) * 2 ** (torch.arange(inputs) // 128 % 3)  # int8 holds these exactly.
    x = x * torch.rand(rows, 1) + torch.randn(rows, 1)
    assert error(native_linear.linear(amx, x, weight, None, "int8"), x.double() @ weight.double().T) < 1e-5
    assert bool(tile_products.value) == (inputs > 30)


@pytest.mark.parametrize("model_type", ATTENTIONS)
def test_attention(model_type, amx, monkeypatch):
    assert_attends_in_bfloat16(model_type, monkeypatch)


def test_float32_uses_no_tiles(amx, tile_products):
    assert_agree(*pair(**WIDE_HEADS), padded(35, 9))
    assert not tile_products.value


def test_a_nan_stays_in_its_own_sequence(amx):
    fused = reloom.fuse(pair(**WIDE_HEADS)[1], precision="int8")
    hidden = torch.randn(3, 35, 64)
    hidden[1, 0, 7] = math.nan
    assert run(fused.encoder, hidden)[0].isnan().any(dim=2).sum(dim=1).tolist() == [0, 35, 0]


def test_the_expert_choice_layer(amx, tile_products):
    layer = ExpertChoiceMoE(128, 512, 2, capacity=9, residual=False, dtype=torch.bfloat16).eval()
    x, gate = torch.randn(2, 20, 128).bfloat16(), torch.randn(2, 20, 2).bfloat16()
    assert error(run(layer, x, gate), run(copy.deepcopy(layer).double(), x.double(), gate.double())) < 1e-2
    assert tile_products.value


@pytest.mark.parametrize("is_faulty", [False, True])
def test_amx_is_trusted_only_after_a_trial(is_faulty, kernels, without_tiles, tile_products, monkeypatch):
    amx, plain = library.bind("amx", kernels), library.bind("avx512_bf16", without_tiles)
    monkeypatch.setattr(library, "load", lambda name: plain if name == "avx512_bf16" else amx)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    faulty = ctypes.c_int.in_dll(kernels, "tiles_are_faulty")
    faulty.value = is_faulty
    try:
        best, asked = map(choice._load.__wrapped__, (None, "amx"))
    finally:
        faulty.value = 0
    assert tile_products.value
    why = "AMX gave wrong results in a trial"
    assert (best, asked) == ((plain._replace(note=why), why) if is_faulty else (amx, amx))
