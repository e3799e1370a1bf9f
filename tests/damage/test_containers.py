"""Each way in which a safetensors, torch, DCP, JSON or YAML file is refused."""

import io
import json
import os
import pickle
import struct
import zipfile

import pytest
import torch

from reloom import ReloomError
from reloom.containers.inert import Global, Object, Persistent
from reloom.containers.pickling import pickle_bytes
from reloom.containers.safetensors import read_safetensors, safetensors_parts
from reloom.containers.text import read_json, read_yaml
from reloom.containers.torch_file import flatten, read_torch_file
from reloom.containers.unpickle import unpickle
from reloom.storage.location import Location
from tests.damage import specimens
from tests.damage.bounds import bounded
from tests.damage.surfaces import GRAPHS, opcodes, zipped


def cases(table):
    return pytest.mark.parametrize(("content", "message"), table.values(), ids=table)


@pytest.fixture
def refused(tmp_path):
    def check(read, content, message, size=0):
        (tmp_path / "f").write_bytes(content)
        os.truncate(tmp_path / "f", size or len(content))  # a hole takes no space
        with bounded(), pytest.raises(ReloomError, match=message):
            read(Location.of(tmp_path / "f"))

    return check


def safe(header, data=8):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    return struct.pack("<Q", len(text)) + text + bytes(data)


def entry(start=0, stop=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@cases(
    {
        "no header": (b"\0" * 20, "has no header"),
        "header past the limit": (struct.pack("<Q", 1 << 62) + b"{}", "the limit is 100,000,000"),
        "header past the end": (struct.pack("<Q", 1 << 20) + b"{}", "cut short"),
        "header not JSON": (safe("{a"), "not valid JSON"),
        "duplicate name": (safe('{"a": 1, "a": 2}'), "'a' twice"),
        "malformed entry": (safe({"a": [1]}), "malformed"),
        "negative offset": (safe({"a": entry(-8, 0)}), "malformed"),
        "unknown dtype": (safe({"a": entry(dtype="F4")}), "dtype F4"),
        "negative size": (safe({"a": entry(shape=[-2])}), "at most 8 sizes"),
        "rank past the limit": (safe({"a": entry(shape=[1] * 8 + [2])}), "at most 8 sizes"),
        "elements past the limit": (safe({"a": entry(0, 0, [0, 1 << 40, 1 << 40])}, 0), r"2\^48"),
        "shape against offsets": (safe({"a": entry(shape=[3])}), "do not match"),
        "overlap": (safe({"a": entry(), "b": entry(4, 12)}, 12), "overlaps"),
        "gap": (safe({"a": entry(4, 12)}, 12), "gap"),
        "terabytes claimed": (safe({"a": entry(0, 1 << 42, [1 << 40])}), "cut short"),
        "stray bytes": (safe({"a": entry()}, 9), "stray bytes"),
    }
)
def test_safetensors(content, message, refused):
    refused(read_safetensors, content, message)


def test_a_tensor_named_like_the_safetensors_metadata_is_not_written():
    with pytest.raises(ReloomError, match="named __metadata__"):
        safetensors_parts({"__metadata__": specimens.LAZY["a"]}, {})


def view(skip=0, shape=(2,), strides=(1,), key="0", more=()):
    storage = Persistent(("storage", Global("torch", "FloatStorage"), key, "cpu", 2))
    return Object(
        Global("torch._utils", "_rebuild_tensor_v2"), (storage, skip, shape, strides, False, {}, *more)
    )


def archive(content, *more, **options):
    pickled = content if isinstance(content, bytes) else pickle_bytes(content)
    return zipped([("a/data.pkl", pickled), ("a/data/0", bytes(8)), *more], **options)


def with_field(whole, offset, value, record=0):
    """With 32 bits changed in one record of the zip directory."""
    before, *records = whole.split(b"PK\x01\x02")
    records[record] = records[record][: offset - 4] + struct.pack("<I", value) + records[record][offset:]
    return b"PK\x01\x02".join([before, *records])


def nested(depth, key="a"):
    return {key: nested(depth - 1, key)} if depth else view()


def repeated(count):
    """A dict in which one tensor has `count` names."""
    names = b"".join(opcodes(str(number)) + b"h\0" for number in range(count))
    return pickle_bytes(view(shape=(1000,), strides=(1,), key="1"))[:-1] + b"q\0" + b"0}(" + names + b"u."


def read_state(file):
    return flatten(read_torch_file(file).content, file)


SOUND = archive({"w": view()})


@cases(
    {
        "not torch": (b"plain text", "not a file that torch.save wrote"),
        "no pickle": (zipped({"a/b": b""}), "no data.pkl"),
        "no directory": (SOUND[:-30], "directory is unreadable"),
        "compressed": (archive({}, compression=zipfile.ZIP_DEFLATED), "is compressed"),
        "duplicate member": (archive({}, ("a/data/0", b"")), "a/data/0 twice"),
        "second pickle in another folder": (archive({}, ("b/data.pkl", b"}.")), "in two folders"),
        "member outside": (with_field(SOUND, 42, 1 << 30), "starts outside"),
        "member past the end": (with_field(SOUND, 24, 1 << 30), "not where the zip directory says"),
        "members overlap": (with_field(SOUND, 42, 0, record=1), "overlaps"),
        "altered pickle": (SOUND.replace(b"cpu", b"gpu"), "checksum"),
        "big-endian": (archive({}, ("a/byteorder", b"big")), "not little-endian"),
        "missing storage": (archive({"w": view(key="1")}), "storage 1 is missing"),
        "another member as storage": (archive({"w": view(key="data.pkl")}), "storage data.pkl is missing"),
        "offset outside": (archive({"w": view(skip=1)}), "outside its storage"),
        "stride outside": (archive({"w": view(strides=(2,))}), "outside its storage"),
        "negative stride": (archive({"w": view(skip=1, strides=(-1,))}), "negative"),
        "too few strides": (archive({"w": view(strides=())}), "outside its storage"),
        "many strides": (archive({"w": view(shape=(0,), strides=(1,) * 9)}), "malformed"),
        "many arguments": (archive({"w": view(more=(None,) * 9)}), "malformed"),
        "terabytes by a stride of zero": (archive({"w": view(shape=(1 << 40,), strides=(0,))}), "100 times"),
        "one storage named too often": (archive(repeated(500), ("a/data/1", bytes(4000))), "100 times"),
        "negated view": (archive({"w": view(more=({"neg": True},))}), "not a plain tensor"),
        "nested too deep": (archive(nested(40)), "over 32 deep"),
        "name too long": (archive(nested(3, "a" * 400)), "limit of 1,024 characters"),
    }
)
def test_torch_zip(content, message, refused):
    refused(read_state, content, message)


def test_a_zip_directory_past_the_limit(tmp_path):
    with open(tmp_path / "f", "wb") as file:
        file.write(b"PK\x03\x04")
        file.seek(1 << 31)
        file.write(struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 1, 1, 1 << 31, 0, 0))
    with bounded(), pytest.raises(ReloomError, match="zip directory of 2,147,483,648 bytes"):
        read_state(Location.of(tmp_path / "f"))


def test_a_pickle_past_the_limit(refused, monkeypatch):
    monkeypatch.setattr("reloom.containers.torch_file.MAX_PICKLE_BYTES", 50)
    refused(read_state, SOUND, "the limit is 50")


def test_layers_that_share_their_weights_are_within_the_limit(tmp_path):
    torch.save(torch.nn.ModuleList([torch.nn.Linear(300, 300)] * 96).state_dict(), tmp_path / "f")
    assert len(read_state(Location.of(tmp_path / "f"))) == 192


def stream(keys=("0",), count=2, little_endian=True):
    head = [0x1950A86A20F9469CFC6C, 1001, {"little_endian": little_endian}, {"w": view()}, list(keys)]
    return b"".join(map(pickle_bytes, head)) + (struct.pack("<Q", count) + bytes(8)) * len(keys)


@cases(
    {
        "big-endian": (stream(little_endian=False), "not little-endian"),
        "unused storage": (stream(["0", "1"]), "no tensor uses"),
        "duplicate storage": (stream(["0", "0"]), "storage 0 twice"),
        "missing storage": (stream([]), "storage 0 is missing"),
        "terabytes claimed": (stream(count=1 << 40), "cut short"),
    }
)
def test_torch_stream(content, message, refused):
    refused(read_state, content, message)


@cases(
    {
        "text opcode": (b"(ino\nsuch\n.", "unsupported pickle opcode"),
        "extension registry": (b"\x82\x01.", "unsupported pickle opcode"),
        "huge integer": (b"\x8b\xff\xff\xff\x7f", "unsupported pickle opcode"),
        "exabytes of bytes": (b"\x8e" + struct.pack("<Q", 1 << 62), "cut short"),
        "gigabytes of text": (b"X\xff\xff\xff\xff", "cut short"),
        "endless module name": (b"c" + b"a" * 2000 + b"\nb\n.", "damaged"),
        "long class name": (opcodes("a") + opcodes("b" * 2000) + b"\x93.", "malformed"),
        "empty stack": (b".", "malformed"),
        "unknown memo": (b"h\x05.", "malformed"),
        "duplicate key": (b"}(" + (opcodes("a") + b"N") * 2 + b"u.", "'a' twice"),
        "duplicate number as key": (b"}(K\1NK\1Nu.", "key 1 twice"),
        "opcodes past the limit": (b"N0" * 600, "limit of 1,000 pickle opcodes"),
    }
)
def test_pickle(content, message, refused):
    refused(lambda file: unpickle(file.open(), file, max_opcodes=1000), content, message)


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_graph_without_end_in_place_of_a_weight(graph, tmp_path):
    (tmp_path / "f").write_bytes(archive(b"}" + opcodes("w") + b"]" + GRAPHS[graph] + b"as."))
    with bounded(), pytest.raises(ReloomError, match="w is not a plain tensor"):
        read_state(Location.of(tmp_path / "f"))


@pytest.mark.parametrize("wrapping", [pickle.TUPLE1, pickle.BINPERSID, b")R"])
def test_a_deep_pickle_is_read_and_freed_without_recursion(wrapping):
    assert len(unpickle(io.BytesIO(b"}N" + wrapping * 100_000 + b"Ns."), "f")) == 1


def test_a_huge_memo_index_allocates_nothing():
    with bounded():
        assert unpickle(io.BytesIO(b"K\7r\xff\xff\xff\x7f."), "f") == 7


@cases(
    {
        "not JSON": (b"{'a': 1}", "not valid JSON"),
        "not UTF-8": (b'{"\xff": 1}', "not valid JSON"),
        "not an object": (b"[]", "should hold a JSON object"),
        "duplicate key": (b'{"a": {"b": 1, "b": 1}}', "'b' twice"),
        "nested past the limit": (b'{"a": ' + b"[" * 32 + b"]" * 32 + b"}", "over 32 deep"),
        "nested past the stack": (b"[" * 100_000, "not valid JSON"),
        "endless number": (b'{"a": ' + b"9" * 100_000 + b"}", "not valid JSON"),
    }
)
def test_json(content, message, refused):
    refused(read_json, content, message)


def test_json_of_too_many_values(refused):
    refused(read_json, b'{"a": [' + b"[]," * 5_000_001 + b"0]}", "limit of 10,000,000 JSON values")


@pytest.mark.parametrize("read", [read_json, read_yaml, Location.read_text])
def test_a_text_file_of_gigabytes(read, refused):
    refused(read, b"{}", "the limit for such a file", size=1 << 32)


def laughs(line, first="{a: 1}"):
    return "\n".join([f"k0: &k0 {first}", *(line.format(n + 1, f"*k{n}") for n in range(30))]).encode()


@cases(
    {
        "not YAML": (b"a: [", "not valid YAML"),
        "not a mapping": (b"", "should hold a YAML mapping"),
        "duplicate key": (b"a: 1\n'a': 2", "'a' twice"),
        "aliases that multiply": (laughs("k{0}: &k{0} [{1}, {1}, {1}]"), "aliases included"),
        "merges that multiply": (laughs("k{0}: &k{0} {{<<: [{1}, {1}, {1}]}}"), "aliases included"),
        "merges of tagged nodes": (laughs("k{0}: &k{0} {{<<: !x {{<<: [{1}, {1}]}}}}"), "not valid YAML"),
        "alias of itself": (b"a: &a [*a]", "contains itself"),
        "nested past the limit": (b"a: " + b"[" * 40 + b"]" * 40, "over 32 deep"),
        "deep brackets many times": (
            b"a: [" + (b"[" * 300 + b"]" * 300 + b",") * 1500 + b"]",
            "over 32 deep",
        ),
        "nested past the stack": (b"- " * 5000, "over 32 deep"),
        "endless number in base 60": (b"a: 1" + b":1" * 5000, "100 digits"),
        "scalar against its tag": (b"a: !!bool maybe", "not valid YAML"),
        "empty number": (b"a: !!int ''", "not valid YAML"),
    }
)
def test_yaml(content, message, refused):
    refused(read_yaml, content, message)


def test_yaml_keeps_aliases_and_merges_and_has_only_jsons_types(tmp_path):
    (tmp_path / "f").write_text(
        "a: &a {b: 1, c: 2}\nd: {<<: *a, c: 3}\ne: !!python/tuple [*a]\nf: 2001-01-01\n"
        "g: !!binary AA==\nh: &h !!python/object:x.y {self: *h}"
    )
    a = {"b": 1, "c": 2}
    wanted = {"a": a, "d": {"b": 1, "c": 3}, "e": [a], "f": "2001-01-01", "g": None, "h": None}
    assert read_yaml(Location.of(tmp_path / "f")) == wanted
