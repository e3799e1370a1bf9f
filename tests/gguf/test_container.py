"""The container against the `gguf` package, and each way in which a file is refused."""

import struct

import gguf
import numpy as np
import pytest

from reloom import ReloomError
from reloom.containers.gguf import Gguf, gguf_files, read_gguf, read_splits
from reloom.quant import ggml, k_quants
from reloom.storage.location import Location
from reloom.tensor.stored import from_array
from tests.damage.bounds import bounded
from tests.files import write_files
from tests.gguf.cases import hard_rows

VALUES = np.random.default_rng(0).normal(size=(2, 3, 256)).astype(np.float32)


def test_what_the_package_writes_is_read(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "f", "llama")
    writer.add_custom_alignment(64)
    writer.add_float32("eps", 1e-5)
    writer.add_int64("count", -3)
    writer.add_array("texts", ["é", ""])
    writer.add_array("numbers", [1, 2])
    kind = gguf.GGMLQuantizationType.TQ2_0
    writer.add_tensor("plain", VALUES[0, :, :5].copy())
    writer.add_tensor("blocks", blocks := gguf.quantize(VALUES, kind), raw_dtype=kind)
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()
    found = read_gguf(Location.of(tmp_path / "f"))
    assert [found.keys[key] for key in ("eps", "count", "texts")] == [1e-5, -3, ["é", ""]]
    assert found.keys["numbers"].tolist() == [1, 2]
    assert np.array_equal(found.tensors["plain"].values("").read(), VALUES[0, :, :5])
    assert np.array_equal(found.tensors["blocks"].values("").read(), gguf.dequantize(blocks, kind))


def test_the_written_types_have_the_numbers_and_sizes_of_the_package():
    for kind in ggml.WRITTEN.values():
        theirs = gguf.GGMLQuantizationType[kind.name]
        assert (kind.number, kind.block_size, kind.block_bytes) == (theirs, *gguf.GGML_QUANT_SIZES[theirs])


@pytest.mark.parametrize("kind", [ggml.Q4_K, ggml.Q5_K, ggml.Q6_K], ids=lambda kind: kind.name)
def test_both_forms_of_a_k_quant_agree_on_any_window(kind, monkeypatch):
    assert k_quants.compiled(), "the native quantisers were not built"
    rows = hard_rows(512).numpy()
    encoded = ggml.encode(from_array(rows), kind, "w")
    native, decoded = encoded.data.read(), encoded.values("w").read()
    monkeypatch.setattr(k_quants, "compiled", lambda: None)
    assert np.array_equal(encoded.data.read(), native)
    assert np.array_equal(encoded.data.window((3, 100), (9, 150)).read(), native[3:12, 100:250])
    assert 0 < np.linalg.norm(decoded[44:] - rows[44:]) / np.linalg.norm(rows[44:]) < 0.08


@pytest.mark.parametrize("kind", [ggml.Q8_0, ggml.Q4_K, ggml.Q6_K], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinite"), (1e9, "range of float16")]
)
def test_values_that_no_block_holds_are_refused(kind, value, message):
    rows = VALUES[0].copy()
    rows[1, 7] = value
    with pytest.raises(ReloomError, match=f"w .*{message}"):
        ggml.encode(from_array(rows), kind, "w").data.read()


def text(value):
    return struct.pack("<Q", len(value)) + value


def file(keys=(), tensors=(), data=0, version=3, counts=None):
    header = (
        b"GGUF"
        + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys))))
        + b"".join([*keys, *tensors])
    )
    return header + bytes(-len(header) % 32 + data)


def key(name=b"k", kind=4, value=bytes(4)):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name=b"t", sizes=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


REFUSED = {
    "another format": (b"GGML" + bytes(40), "not a GGUF file"),
    "version 1": (file(version=1), "of version 1"),
    "big-endian": (file(version=3 << 24), "big-endian"),
    "many tensors": (file(counts=(1 << 60, 0)), "tensors; the limit"),
    "many keys": (file(counts=(0, 1 << 60)), "keys; the limit"),
    "long text": (file([key(kind=8, value=struct.pack("<Q", 1 << 60))]), "cut short"),
    "long array": (file([key(kind=9, value=struct.pack("<IQ", 8, 1 << 40))]), "arrays; the limit"),
    "nested array": (file([key(kind=9, value=struct.pack("<IQ", 9, 1))]), "unknown type 9"),
    "long name": (file([key(b"k" * 2000)]), "in a name; the limit"),
    "key twice": (file([key(), key()]), "key k twice"),
    "alignment": (file([key(b"general.alignment")]), "no power of two"),
    "tensor twice": (file([], [tensor(), tensor(offset=32)], 64), "tensor t twice"),
    "five axes": (file([], [tensor(sizes=(1,) * 5)], 32), "axes for a tensor; the limit"),
    "huge shape": (file([], [tensor(sizes=(1 << 40, 1 << 40))], 32), "past the limit"),
    "unknown type": (file([], [tensor(kind=99)], 32), "type 99"),
    "integers": (file([], [tensor(kind=26)], 32), "type 26"),
    "part of a block": (file([], [tensor(kind=8)], 32), "Q8_0 cannot have"),
    "overlap": (file([], [tensor(), tensor(b"u")], 64), "not where the tensor before it ends"),
    "cut short": (file([], [tensor()], 31), "cut short"),
    "stray bytes": (file([], [tensor()], 33), "stray bytes"),
    "renamed split": (file([key(b"split.count", 2, b"\2\0")]), "its name must end"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_damaged_file_is_refused(content, message, tmp_path):
    (tmp_path / "f").write_bytes(content)
    with bounded(), pytest.raises(ReloomError, match=message):
        read_splits(Location.of(tmp_path / "f"))


def test_splits_must_all_be_there_and_in_their_places(tmp_path):
    tensors = {name: ggml.encode(from_array(VALUES), ggml.F16, name) for name in "abc"}
    write_files(tmp_path, gguf_files("m", Gguf({"k": 1}, tensors), most=1))
    first, second, third = sorted(tmp_path.iterdir())
    assert list(read_splits(Location.of(third)).tensors) == list(tensors)
    second.write_bytes(third.read_bytes())
    with pytest.raises(ReloomError, match="is not split 2"):
        read_splits(Location.of(first))
    second.unlink()
    with pytest.raises(ReloomError, match=r"m-00002-of-00003\.gguf is missing"):
        read_splits(Location.of(first))
