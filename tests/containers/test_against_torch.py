"""torch and safetensors open what reloom writes, and the reverse."""

import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from reloom.containers.dcp import read_dcp
from reloom.containers.dcp_writing import Chunked, dcp_files
from reloom.containers.safetensors import read_safetensors, safetensors_parts
from reloom.containers.torch_file import flatten, read_torch_file, torch_file_parts
from reloom.storage.location import Location
from reloom.tensor.dtypes import BY_NAME, BYTE
from reloom.tensor.lazy import Zeros
from reloom.tensor.output import OutputFile, Payload
from reloom.tensor.stored import from_array
from tests.files import write_files

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DTYPES = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
GRID = torch.arange(105.0).reshape(3, 5, 7)
PLAIN = {name: GRID.to(getattr(torch, name)) for name in DTYPES}
PLAIN |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 4), "naïve name": GRID[0].clone()}
EIGHT_BIT = {name: GRID.to(getattr(torch, name)) for name in ("float8_e4m3fn", "float8_e5m2")}
VIEWS = {
    "transposed": GRID[1].T,
    "permuted": GRID.permute(2, 0, 1),
    "sliced": GRID[1:, ::2, 3:],
    "expanded": GRID[0, 2].expand(4, 7),
    "parameter": torch.nn.Parameter(GRID[2]),
}


def bytes_of(tensor):
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def lazy(tensors):
    return {
        name: from_array(np.frombuffer(bytes_of(t), BY_NAME[str(t.dtype)[6:]]).reshape(t.shape))
        for name, t in tensors.items()
    }


def assert_same(ours, theirs):
    assert {name: (t.shape, f"torch.{t.dtype.name}", t.read().tobytes()) for name, t in ours.items()} == {
        name: (tuple(t.shape), str(t.dtype), bytes_of(t)) for name, t in theirs.items()
    }


def test_reading_safetensors(tmp_path):
    safetensors.torch.save_file({k: t.clone() for k, t in (PLAIN | EIGHT_BIT).items()}, tmp_path / "f")
    assert_same(read_safetensors(Location.of(tmp_path / "f")).tensors, PLAIN | EIGHT_BIT)


def test_writing_safetensors(tmp_path):
    ours = lazy(PLAIN | EIGHT_BIT)
    write_files(tmp_path, [OutputFile("f", safetensors_parts(ours, {"format": "pt"}))])
    assert_same(ours, safetensors.torch.load_file(tmp_path / "f"))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("as_zip", [True, False])
def test_reading_torch_files(as_zip, protocol, tmp_path):
    theirs = PLAIN | VIEWS | (EIGHT_BIT if as_zip else {})
    torch.save(theirs, tmp_path / "f", pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
    assert_same(
        flatten(read_torch_file(Location.of(tmp_path / "f")).content, Location.of(tmp_path / "f")), theirs
    )


@pytest.mark.parametrize("job_bytes", [64, 1 << 20])
def test_writing_torch_files(job_bytes, tmp_path):
    ours = lazy(PLAIN | EIGHT_BIT)
    write_files(tmp_path, [OutputFile("f", torch_file_parts({"model": ours, "step": 3}))], job_bytes)
    assert zipfile.ZipFile(tmp_path / "f").testzip() is None
    for mmap in (False, True):
        assert_same(ours, torch.load(tmp_path / "f", weights_only=True, mmap=mmap)["model"])


def test_a_torch_file_past_4_gigabytes(tmp_path):
    ours = {"large": Zeros(((1 << 32) + 5,), BYTE), **lazy({"beyond": GRID})}
    with open(tmp_path / "f", "wb") as file:
        for part in torch_file_parts(ours):
            if isinstance(part, bytes):
                file.write(part)
            elif not isinstance(part, Payload):
                file.write(part.render([0] * len(part.payloads)))
            elif part.tensor is ours["large"]:
                file.seek(len(part), 1)  # a hole, which takes neither time nor space
            else:
                file.write(part.tensor.read().tobytes())
    theirs = torch.load(tmp_path / "f", weights_only=True, mmap=True)
    assert theirs["large"].shape == ours["large"].shape and torch.equal(theirs["beyond"], GRID)
    assert_same({"beyond": read_torch_file(Location.of(tmp_path / "f")).content["beyond"]}, {"beyond": GRID})


def test_reading_distributed_checkpoints(tmp_path):
    dcp.save(PLAIN | VIEWS | {"step": 3}, checkpoint_id=tmp_path, no_dist=True)
    found = read_dcp(Location.of(tmp_path), skip=lambda key: False)
    assert_same(found.tensors, PLAIN | VIEWS)
    assert found.objects["step"].open().content == 3


def test_writing_distributed_checkpoints(tmp_path):
    whole = lazy({"grid": GRID})["grid"]
    chunks = [((0, 0, 0), whole.narrow(2, 0, 3)), ((0, 0, 3), whole.narrow(2, 3, 7))]
    write_files(tmp_path, dcp_files("d", {"grid": Chunked(whole.shape, chunks)}, {}, max_file_bytes=100))
    dcp.load(state := {"grid": torch.empty_like(GRID)}, checkpoint_id=tmp_path / "d", no_dist=True)
    assert torch.equal(state["grid"], GRID)
