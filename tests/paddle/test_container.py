""".pdparams files, as NumPy and pickle themselves write and read them, whole and damaged."""

import collections
import os
import pickle

import numpy as np
import pytest

from reloom import ReloomError
from reloom.containers.pdparams import pdparams_parts, read_pdparams
from reloom.storage.location import Location
from reloom.tensor.dtypes import BFLOAT16, FLOAT8_E4M3
from reloom.tensor.output import OutputFile
from reloom.tensor.stored import from_array
from tests.damage import assert_survives_damage
from tests.files import write_files

GRID = np.random.default_rng(0).normal(size=(3, 5, 7)).astype(np.float32)
LARGE = np.random.default_rng(1).normal(size=(700, 450)).astype(np.float32)  # more than one block
ARRAYS = {
    name: (GRID * 9).astype(name) for name in ("float64", "float32", "float16", "int64", "int8", "bool")
}
ARRAYS |= {"fortran": GRID[0].T, "fortran 3": GRID.T, "scalar": np.array(2.5), "empty": GRID[:0]}
ARRAYS |= {"large": LARGE, "large fortran": LARGE.T, "tied": LARGE}


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def array_with(shape=(2,), dtype="f4", data=bytes(8)):
    maker, arguments, _ = GRID.__reduce__()
    return Call(maker, arguments, (1, shape, np.dtype(dtype), False, data))


def split(shape, names):
    return {"UnpackBigParamInfor@@": {"w": {"OriginShape": shape, "slices": names}}}


@pytest.fixture
def read(tmp_path):
    def read_back(content, protocol=4, **options):
        file = tmp_path / "model.pdparams"
        file.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, protocol))
        return read_pdparams(Location.of(file), **options)

    return read_back


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_arrays_are_read_as_numpy_pickled_them(protocol, read):
    tensors = read(ARRAYS | {"StructuredToParameterName@@": {"tied": "linear_0.w_0"}}, protocol)
    assert list(tensors) == list(ARRAYS)
    for name, array in ARRAYS.items():
        assert tensors[name].dtype == array.dtype and np.array_equal(tensors[name].read(), array), name


@pytest.mark.parametrize("values", [LARGE, np.full_like(LARGE, 0), np.full(LARGE.shape, -1, np.int32)])
def test_any_window_of_protocol_2_text_is_decoded(values, read):
    tensor = read({"w": values}, 2)["w"]
    for top, left in np.random.default_rng(2).integers(0, 440, (40, 2)).tolist():
        assert np.array_equal(
            tensor.window((top, left), (3, 9)).read(), values[top : top + 3, left : left + 9]
        )


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_split_tensor_is_joined(protocol, read):
    pieces = {f"w@@.{number}": piece for number, piece in enumerate(np.array_split(LARGE.ravel(), 11))}
    tensors = read(pieces | split(LARGE.shape, list(pieces)), protocol)
    assert list(tensors) == ["w"]
    assert np.array_equal(tensors["w"].transpose().read(), LARGE.T)


def test_a_state_dict_may_be_nested_beside_other_values(read):
    state = collections.OrderedDict(a=Call(tuple, (("w_0", GRID),)), b=Call(eval, ("data", {"data": GRID})))
    passed_over = []
    tensors = read({"model": state, "epoch": 3, "loss": np.float32(1)}, pass_over=passed_over.append)
    assert (list(tensors), passed_over) == (["model.a", "model.b"], ["epoch", "loss"])


def test_pickle_reads_what_is_written_and_bfloat16_is_uint16(tmp_path):
    arrays = ARRAYS | {"half": GRID.astype(BFLOAT16)}
    parts = pdparams_parts({name: from_array(array) for name, array in arrays.items()})
    write_files(tmp_path, [OutputFile("file", parts)])
    got = pickle.loads((tmp_path / "file").read_bytes())
    for name, array in (arrays | {"half": arrays["half"].view(np.uint16)}).items():
        assert got[name].dtype == array.dtype and np.array_equal(got[name], array), name
    assert np.array_equal(read_pdparams(Location.of(tmp_path / "file"))["half"].read(), arrays["half"])


@pytest.mark.parametrize("dtype", [FLOAT8_E4M3, np.uint16])
def test_a_dtype_that_paddle_lacks_is_not_written(dtype):
    with pytest.raises(ReloomError, match="a Paddle file cannot hold"):
        pdparams_parts({"w": from_array(np.ones(2, dtype))})


CYCLE = {}
CYCLE["self"] = CYCLE
FLAT = GRID.ravel()
REFUSED = {
    "has no pickle": b"PK\x03\x04",
    "is cut short": pickle.dumps({"w": GRID})[:300],
    "does not hold a state dict": [GRID],
    "array of Python objects": {"w": np.array([None, 1])},
    "not little-endian": {"w": GRID.astype(">f4")},
    "NumPy dtype U1": {"w": np.array(["a"])},
    "does not hold the 4,000,000,000,000 bytes": {"w": array_with(shape=(10**6, 10**6))},
    "does not hold the 8 bytes": {"w": array_with(data=bytes(9))},
    "limit of 2.48 elements": {"w": array_with(shape=(1 << 40, 1 << 40))},
    "at most 8 sizes": {"w": array_with(shape=(-2,))},
    "array's record is malformed": {"w": Call(*GRID.__reduce__()[:2])},
    "does not stand for bytes": {"w": array_with(data="\u0100" * 8)},
    "repeats another part": CYCLE,
    "the tensor a.b twice": {"a.b": GRID, "a": {"b": GRID}},
    "table of split tensors is malformed": {"UnpackBigParamInfor@@": []},
    "record of the split tensor w is malformed": {"w": GRID, "p": FLAT} | split(GRID.shape, ["p"]),
    "piece of the split tensor w is missing": {"p": FLAT} | split((210,), ["p", "p"]),
    "do not make up the shape": {"p": FLAT} | split((106,), ["p"]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message, read):
    with pytest.raises(ReloomError, match=message):
        read(REFUSED[message])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"ab", "holds 40,001 bytes, not 40,000"),
        (b"\xff\xbf", "stand for bytes"),
        (b"\xc4\x80", "stand for bytes"),
        (b"\x80" * 4096, "stand for bytes"),
    ],
)
def test_damaged_protocol_2_text_is_refused(text, message, read):
    content = pickle.dumps({"w": np.full(40_000, 255, np.uint8)}, 2)
    middle = content.index(b"\xc3\xbf" * 99) + 5000
    with pytest.raises(ReloomError, match=message):
        read(content[:middle] + text + content[middle + len(text) :])["w"].read()


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_file_that_shrinks_while_it_is_read_is_refused(protocol, read, tmp_path):
    tensor = read({"w": LARGE}, protocol)["w"]
    os.truncate(tmp_path / "model.pdparams", 1000)
    with pytest.raises(ReloomError, match="cut short"):
        tensor.read()


@pytest.mark.parametrize("maker", [os.mkdir, eval])
def test_a_call_is_refused_and_not_made(maker, read, tmp_path):
    marker = str(tmp_path / "marker")
    with pytest.raises(ReloomError, match="not a plain tensor"):
        read({"w": Call(maker, (marker if maker is os.mkdir else f"open({marker!r}, 'w')",))})
    assert not os.path.exists(marker)


@pytest.mark.parametrize("protocol", [2, 4])
def test_any_cut_or_changed_byte_is_read_or_refused(protocol, read, tmp_path):
    read({"a": GRID[0, :2, :2].copy().T, "p": FLAT[:4]} | split((2, 2), ["p"]), protocol)
    file = tmp_path / "model.pdparams"
    assert_survives_damage(file, lambda: [t.read() for t in read_pdparams(Location.of(file)).values()])
