"""Each compiled kernel gives the bits of its NumPy form, at any shape, stride and value."""

import random

import ml_dtypes
import numpy as np
import pytest

from reloom import ReloomError
from reloom.quant.block_fp8 import BlockFp8, Fp4Matrix
from reloom.quant.compressed_tensors import Grouped
from reloom.quant.groups import ScaledRows
from reloom.quant.nvfp4 import Nvfp4Form
from reloom.quant.scaling import measured_error, round_to_fp8
from reloom.tensor import compiled
from reloom.tensor.computed import Dequantised, round_into
from reloom.tensor.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, bits
from reloom.tensor.low_rank import Merged
from reloom.tensor.stored import from_array
from reloom.tensor.sums import weighted_sum

KINDS = (FLOAT32, BFLOAT16, FLOAT16)
pytestmark = pytest.mark.skipif(
    not compiled.library(), reason="The kernels are not built, or not for this CPU."
)


@pytest.fixture
def both_ways(monkeypatch):
    def run(compute, is_finite=True):
        def outcome():
            try:
                return bits(compute()).tobytes()
            except ReloomError as refusal:
                return str(refusal)

        class Counting:
            def __getattr__(self, name):
                return lambda *arguments: taken.append(getattr(library, name)(*arguments)) or taken[-1]

        taken, library = [], compiled.library()
        with monkeypatch.context() as patch:
            patch.setattr(compiled, "_WORTH_A_CALL", 1)
            patch.setattr(compiled, "library", Counting)
            fast = outcome()
            patch.setattr(compiled, "library", lambda: None)
            assert fast == outcome()
        assert taken and (all(taken) or not is_finite)

    return run


def matrix(draw, dtype, shape=None, spread=4):
    """It lies within a larger one, and its values are of many sizes."""
    rows, columns = shape or (draw.randint(1, 40), draw.randint(1, 90))
    generator, size = np.random.default_rng(draw.getrandbits(32)), (rows, columns + 3)
    values = generator.normal(size=size) * 10.0 ** generator.integers(-2 * spread, spread, size)
    return values.astype(dtype)[:, 1:-2]


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("source", KINDS)
def test_every_value_is_cast_alike(both_ways, source, target):
    def cast(values):
        round_into(out := np.zeros((len(values), values.shape[1] + 1), target)[:, 1:], values, "it")
        return out

    upper = np.arange(1 << 16, dtype=np.uint32)
    if source == FLOAT32:  # These are the halfway points of both narrow kinds, and their neighbours.
        lower = [edge + step for edge in (0x1000, 0x3000, 0x8000, 0xF000) for step in (-1, 0, 1)]
        every = (upper[:, None] << 16 | np.array([0, *lower], np.uint32)).view(FLOAT32).reshape(-1)
    else:
        every = upper.astype(np.uint16).view(source)
    with np.errstate(all="ignore"):
        fits = np.isfinite(every.astype(FLOAT32).astype(target))
        edges = every[~fits][np.argsort(np.abs(every[~fits].astype(FLOAT32)))[[0, 1, -1]]]
    both_ways(lambda: cast(every[fits][None]))
    for edge in edges:
        both_ways(lambda edge=edge: cast(np.array([[1, edge, 2]], source)), is_finite=False)
    values = matrix(random.Random(0), source)
    both_ways(lambda: cast(values))


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes(both_ways, seed):
    draw = random.Random(seed)
    dtype, other = draw.choice(KINDS), draw.choice(KINDS)
    values = matrix(draw, dtype)
    (rows, columns), width, height = values.shape, draw.choice([1, 8, 13, 32, 1 << 48]), draw.randint(1, 50)
    both_ways(from_array(values).transpose().read) if min(rows, columns) > 1 else None

    starts = draw.randrange(rows), draw.randrange(columns)
    window = starts, (rows - starts[0], columns - starts[1])
    codes = np.random.default_rng(seed).integers(0, 256, values.shape, np.uint8)
    if seed % 4:
        codes[codes & 0x7F == 0x7F] = 1
    for kind, block in ((Dequantised, (height, width)), (ScaledRows, (1, width))):
        scales = from_array(matrix(draw, other, (-(-rows // block[0]), -(-columns // width)), spread=2))
        tensor = kind(values.shape, dtype, from_array(codes.view(FLOAT8_E4M3)), scales, block, "it")
        both_ways(tensor.window(*window).read, is_finite=False)

    left, right = (from_array(matrix(draw, FLOAT32, shape, spread=1)) for shape in ((rows, 3), (3, columns)))
    both_ways(Merged(values.shape, other, from_array(values), left, right, 0.5, "it").window(*window).read)

    terms = [
        matrix(draw, draw.choice(KINDS), (rows, 17 * columns)).copy() for _ in range(draw.randint(1, 10))
    ]
    weights = [draw.uniform(-2, 2) for _ in terms]
    both_ways(lambda: weighted_sum(iter(terms), weights, 0.3, FLOAT32))

    skip, squares = draw.randrange(min(width, 99)), []
    shape = draw.choice([1, rows]), -(-(skip + columns) // width)
    scales = np.abs(values).max().astype(FLOAT32) / 448 * np.random.default_rng(seed).uniform(1, 2, shape)

    def quantised():
        squares.append(np.zeros(2))
        out = np.empty(values.shape, np.uint8)
        round_to_fp8(out, values, compiled.Scales(scales.astype(FLOAT32), width, skip), squares[-1])
        return out

    both_ways(quantised)
    assert squares[0] == pytest.approx(squares[1], rel=1e-4)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["fp8", "fp8-row", "int4", "nvfp4", "mxfp4"])
def test_each_format_is_written_and_read_alike(both_ways, kind, seed):
    draw = random.Random(seed)
    dtype, rows, columns = KINDS[seed % 3], draw.randint(2, 40), 32 * draw.randint(1, 5)
    values = matrix(draw, dtype, (rows, columns), spread=draw.choice([1, 2])).copy()
    # These rows hold every tie of the four-bit kinds, and zeros of both signs.
    values[0], values[1] = np.resize(np.arange(-24, 25) / 4, columns), np.resize([0.0, -0.0], columns)
    values[0, ::16] = 7 if kind == "int4" else 6
    values[2:] *= seed > 2 or 1e-3
    form = {
        "fp8": BlockFp8((draw.randint(1, 9), draw.choice([13, 32, 128]))),
        "fp8-row": Grouped(False, (1, 0), FLOAT32),
        "int4": Grouped(True, (1, 32), dtype),
        "nvfp4": Nvfp4Form(),
        "mxfp4": Fp4Matrix("scale"),
    }[kind]
    errors = []

    def stored():
        encoded = form.encode("weight", from_array(values))
        parts = [part.read().tobytes() for part in (*encoded.stored.values(), encoded.values)]
        errors.append(measured_error(encoded.measured))
        corners = [part.narrow(1, 1, part.shape[1]) for part in encoded.stored.values() if part.shape[1:]]
        return np.frombuffer(b"".join(parts + [part.read().tobytes() for part in corners]), np.uint8)

    both_ways(stored)
    assert errors[0] == pytest.approx(errors[1], rel=1e-4)
    values[-1, draw.randrange(columns)] = draw.choice([np.nan, -np.inf])
    both_ways(stored, is_finite=False)


@pytest.mark.parametrize("dtype", KINDS)
def test_one_bit_or_one_infinity_is_found_anywhere(dtype):
    values = np.random.default_rng(0).normal(size=37).astype(dtype)
    values[3] = ml_dtypes.finfo(dtype).max
    assert compiled.are_same_and_finite(values, values.copy())
    for place in range(len(values)):
        other = values.copy()
        bits(other)[place] ^= 1 << place % (8 * dtype.itemsize)
        assert not compiled.are_same_and_finite(values, other)
        other[place] = [np.inf, -np.inf, np.nan][place % 3]
        assert not compiled.are_same_and_finite(other, other)


@pytest.mark.parametrize("scale", [1.0, -0.3, 1e-41, 3e34, 1e36, np.inf, np.nan])
def test_every_code_is_dequantised_alike(both_ways, scale):
    for codes in (np.arange(256, dtype=np.uint8), np.arange(256, dtype=np.uint8) & 0xFE):
        stored = from_array(codes.view(FLOAT8_E4M3)[None]), from_array(np.full((1, 1), scale, FLOAT32))
        both_ways(Dequantised((1, 256), BFLOAT16, *stored, (1, 256), "it").read, is_finite=False)
