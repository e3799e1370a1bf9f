"""OneFlow's three containers, whole and damaged."""

import pickle
import shutil

import numpy as np
import pytest

from reloom import ReloomError
from reloom.containers.inert import Global, Object
from reloom.containers.numpy_pickle import array_record
from reloom.containers.oneflow import oneflow_files, read_oneflow
from reloom.containers.pickling import pickle_bytes, pickle_parts
from reloom.storage.location import Location
from reloom.tensor.dtypes import BFLOAT16
from reloom.tensor.output import OutputFile
from reloom.tensor.stored import from_array
from tests.damage import assert_survives_damage
from tests.files import write_files

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def read(path):
    return {name: tensor.read() for name, tensor in read_oneflow(Location.of(path)).items()}


def record(**state):
    return Object(Global("oneflow", "Tensor"), state=state, is_instance=True)


def single_file(folder, code=2):
    dtype = Object(Global("oneflow._oneflow_internal", "dtype"), state=code, is_instance=True)
    tensor = record(data=array_record(from_array(VALUES), VALUES.dtype), dtype=dtype)
    write_files(folder, [OutputFile("file", pickle_parts({"protocol_version": 1, "data": {"w": tensor}}))])
    return folder / "file"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    write_files(tmp_path, oneflow_files("model", {"w": from_array(VALUES)}))
    return tmp_path / "model"


def test_the_three_containers_hold_the_same(folder, tmp_path):
    shutil.copytree(folder / "tensor_0", tmp_path / "named/w")
    for path in (folder, tmp_path / "named", single_file(tmp_path)):
        assert np.array_equal(read(path)["w"], VALUES)


def test_a_single_file_may_declare_bfloat16(tmp_path):
    assert read(single_file(tmp_path, code=11))["w"].dtype == BFLOAT16


def test_an_array_of_another_dtype_than_declared_is_refused(tmp_path):
    with pytest.raises(ReloomError, match="data type 6, but its array is float32"):
        read(single_file(tmp_path, code=6))


@pytest.mark.parametrize("path", ["../outside", "tensor_0/../../outside", "..\\outside", "{}/outside", ""])
def test_a_tensor_path_that_leaves_the_folder_is_refused(path, folder, tmp_path):
    shutil.copytree(folder / "tensor_0", tmp_path / "outside")
    state = {"w": record(path=path.format(tmp_path))}
    (folder / "pickled_data").write_bytes(pickle_bytes({"protocol_version": 1, "data": state}))
    with pytest.raises(ReloomError, match="leads out of the checkpoint's folder"):
        read(folder)


DAMAGE = {
    "out is missing": ("tensor_0/out", None),
    "out is cut short": ("tensor_0/out", bytes(23)),
    "out has stray bytes": ("tensor_0/out", bytes(25)),
    "meta is missing": ("tensor_0/meta", None),
    "meta is damaged": ("tensor_0/meta", b"shape { dim: -6 } data_type: kFloat"),
    "the limit for such a file": ("tensor_0/meta", b" " * 5000),
    "data type kTensorBuffer": ("tensor_0/meta", b"shape { dim: 6 } data_type: kTensorBuffer"),
    "needs 4,000,000,000,000 bytes": ("tensor_0/meta", b"shape { dim: 1000000000000 } data_type: kFloat"),
    "at most 8 sizes": ("tensor_0/meta", b"shape {" + b" dim: 1" * 9 + b"} data_type: kFloat"),
    "pickled_data is missing": ("pickled_data", None),
    "format version 2": ("pickled_data", {"protocol_version": 2, "data": {}}),
    "not a state dict": ("pickled_data", [1]),
    "record of w is malformed": ("pickled_data", {"protocol_version": 1, "data": {"w": record(path=5)}}),
    "array of Python objects": (
        "pickled_data",
        pickle.dumps({"protocol_version": 1, "data": {"w": np.array([None])}}, protocol=4),
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_refused(message, folder):
    name, content = DAMAGE[message]
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content if isinstance(content, bytes) else pickle_bytes(content))
    with pytest.raises(ReloomError, match=message):
        read(folder)


def test_a_call_in_the_pickle_is_refused_and_not_made(folder, tmp_path):
    call = Object(Global("os", "mkdir"), (str(tmp_path / "marker"),))
    (folder / "pickled_data").write_bytes(pickle_bytes({"protocol_version": 1, "data": {"w": call}}))
    with pytest.raises(ReloomError, match=r"not a plain tensor but os\.mkdir"):
        read(folder)
    assert not (tmp_path / "marker").exists()


def test_a_dtype_that_oneflow_cannot_load_is_not_written():
    with pytest.raises(ReloomError, match="w is bfloat16"):
        oneflow_files("model", {"w": from_array(VALUES.astype(BFLOAT16))})


@pytest.mark.parametrize("name", ["pickled_data", "tensor_0/meta", "single file"])
def test_any_cut_or_changed_byte_is_read_or_refused(name, folder, tmp_path):
    container = single_file(tmp_path) if name == "single file" else folder
    assert_survives_damage(container if container.is_file() else folder / name, lambda: read(container))
