"""Each way in which a torch distributed checkpoint is refused."""

import os
import pickle
import shutil
from dataclasses import replace

import pytest
import torch

from reloom import ReloomError
from reloom.containers.dcp import read_dcp
from reloom.containers.dcp_writing import Chunked, dcp_files
from reloom.storage.location import Location
from tests.damage.bounds import bounded
from tests.damage.specimens import LAZY
from tests.files import write_files


class Checkpoint:
    """One tensor of two chunks, with its metadata in torch's own classes."""

    def __init__(self, root):
        rows = LAZY["a"].chunk(2)
        write_files(
            root, dcp_files("d", {"w": Chunked((2, 3), [((0, 0), rows[0]), ((1, 0), rows[1])])}, {}, 1 << 20)
        )
        self.folder = root / "d"
        self.metadata = pickle.loads((self.folder / ".metadata").read_bytes())
        self.entries, self.places = self.metadata.state_dict_metadata, self.metadata.storage_data
        self.tensor, self.chunk = self.entries["w"], self.entries["w"].chunks[1]
        self.index, self.place = list(self.places.items())[1]

    def read(self):
        (self.folder / ".metadata").write_bytes(pickle.dumps(self.metadata))
        return read_dcp(Location.of(self.folder), skip=lambda key: False).tensors["w"].read()


def setting(part, **fields):
    return lambda checkpoint: vars(getattr(checkpoint, part)).update(fields)


def sharing_bytes(checkpoint):
    checkpoint.place.offset, checkpoint.place.relative_path = 0, "./__0_0.distcp"


def listed_twice(checkpoint):
    other = replace(checkpoint.index, fqn="other")
    checkpoint.places[other] = checkpoint.place
    vars(other)["fqn"] = "w"


def moved(checkpoint):
    checkpoint.chunk.offsets = vars(checkpoint.index)["offset"] = torch.Size([0, 1])


REFUSED = {
    "not metadata": (setting("metadata", storage_data=None), "is not the metadata"),
    "malformed entry": (lambda c: c.entries.update(w=3), "entry is malformed"),
    "entry without chunks": (setting("tensor", chunks=None), "malformed or has no data"),
    "malformed place": (setting("place", offset=-1), "place is malformed"),
    "missing file": (setting("place", relative_path="other"), "other is missing"),
    "folder for a file": (setting("place", relative_path="."), "not a regular file"),
    "place past the end": (setting("place", length=1 << 40), "cut short"),
    "compressed": (setting("place", transform_descriptors=["stream.zstd/1"]), "transformed"),
    "chunks that share bytes": (sharing_bytes, "share the bytes"),
    "place listed twice": (listed_twice, "lists a chunk of w twice"),
    "chunk listed twice": (lambda c: c.tensor.chunks.append(c.chunk), "missing or listed twice"),
    "chunk without a place": (lambda c: c.places.pop(c.index), "missing or listed twice"),
    "chunks without a tensor": (lambda c: c.entries.clear(), "has no such tensor"),
    "missing chunk": (lambda c: c.tensor.chunks.pop(), "overlap or leave a gap"),
    "overlapping chunks": (moved, "overlap or leave a gap"),
    "terabytes claimed": (setting("chunk", sizes=torch.Size([1 << 40, 3])), "larger than its stored bytes"),
    "unknown dtype": (lambda c: setattr(c.tensor.properties, "dtype", torch.qint8), "dtype"),
    "chunk of another dtype": (lambda c: setattr(c.tensor.properties, "dtype", torch.int32), "is not what"),
}


def test_the_unaltered_checkpoint_is_read(tmp_path):
    assert (Checkpoint(tmp_path).read() == LAZY["a"].read()).all()


@pytest.mark.parametrize(("alter", "message"), REFUSED.values(), ids=REFUSED)
def test_refused(alter, message, tmp_path):
    alter(checkpoint := Checkpoint(tmp_path))
    with bounded(), pytest.raises(ReloomError, match=message):
        checkpoint.read()


@pytest.mark.parametrize("name", ["../outside", "{root}/outside", "x/../../outside", "..\\outside"])
def test_a_file_outside_the_folder(name, tmp_path):
    checkpoint = Checkpoint(tmp_path)
    shutil.copy(checkpoint.folder / "__0_0.distcp", tmp_path / "outside")
    checkpoint.place.relative_path = name.format(root=tmp_path)
    with pytest.raises(ReloomError, match="leads out"):
        checkpoint.read()


def test_metadata_past_the_limit(tmp_path):
    folder = Checkpoint(tmp_path).folder
    os.truncate(folder / ".metadata", 1 << 30)
    with pytest.raises(ReloomError, match="the limit is 500,000,000"):
        read_dcp(Location.of(folder), skip=lambda key: False)


@pytest.mark.parametrize(
    ("end", "cause"), [(b".", "opcodes, past the limit of 150,000,000"), (b"N", "cut short")]
)
def test_a_huge_metadata_is_refused_by_its_ends(end, cause, tmp_path):
    with open(tmp_path / ".metadata", "wb") as file:
        file.write(b"N0" * 200_000)
        file.seek(160_000_000)
        file.write(end)
    with pytest.raises(ReloomError, match=cause):
        read_dcp(Location.of(tmp_path), skip=lambda key: False)
