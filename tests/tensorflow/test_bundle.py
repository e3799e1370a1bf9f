"""Damaged tensor bundles. That TensorFlow reads the whole ones is shown in tests/frameworks."""

import struct
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reloom import ReloomError
from reloom.containers import tf_table
from reloom.containers.tf_bundle import bundle_files, read_bundle
from reloom.containers.tf_messages import message, parse
from reloom.containers.tf_table import masked, read_table, table_bytes, unmasked
from reloom.storage.location import Location
from reloom.tensor.checksums import checksum
from reloom.tensor.dtypes import FLOAT8_E5M2
from reloom.tensor.lazy import Zeros
from tests.deepspeed.cases import copy_of
from tests.tensorflow.bundles import editing_table

BIAS, WORDS = b"bert/pooler/dense/bias", b"bert/embeddings/word_embeddings"
MAGIC = bytes.fromhex("57fb808b247547db")


@pytest.fixture
def index(tmp_path):
    return copy_of("tf-bert-partitioned", tmp_path) / "model.ckpt-0.index"


def read_all(index):
    bundle = read_bundle(Location.of(index))
    for name, tensor in bundle.tensors.items():
        tensor.read()
        for check in bundle.checksums[name]:
            check.run()


def test_the_masked_checksum_is_tensorflows():
    assert masked(checksum("crc32c", b"123456789")) == 0xC78AB0E5
    assert unmasked(0xC78AB0E5) == 0xE3069283


def test_refuses_an_index_cut_at_any_offset(index):
    whole = index.read_bytes()
    read_all(index)
    for length in range(len(whole)):
        index.write_bytes(whole[:length])
        with pytest.raises(ReloomError, match="cut short"):
            read_all(index)


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_altered_entries_are_read_or_refused(index, data):
    whole = index.read_bytes()
    with editing_table(index) as table:  # which mends the table's own checksums
        key = data.draw(st.sampled_from(sorted(table)))
        at = data.draw(st.integers(0, len(table[key])))
        table[key] = table[key][:at] + data.draw(st.binary(max_size=3)) + table[key][at + 1 :]
    with suppress(ReloomError):
        read_all(index)
    index.write_bytes(whole)


def block(content, compression=0):
    content += bytes([compression])
    return content + struct.pack("<I", masked(checksum("crc32c", content)))


def table_of(entries, *, restarts=0, compression=0, handles=1):
    """One data block of these bytes, which the index block names `handles` times."""
    data = block(entries + struct.pack("<I", restarts), compression)
    listing = bytes([0, 1, 2, 122, 0, len(data) - 5]) * handles + bytes(4)
    return data + block(listing) + bytes([0, 0, len(data), len(listing)]).ljust(40, b"\0") + MAGIC


ONE = b"\0\1\1av"
TABLES = {
    "checksum": (b"\1" + table_of(ONE)[1:], "checksum of the block at byte 0"),
    "block outside": (b"\0\0\0\x7f".ljust(40, b"\0") + MAGIC, "block lies outside"),
    "snappy": (table_of(ONE, compression=1), "is compressed"),
    "restarts": (table_of(ONE, restarts=1 << 30), "more restart points than room"),
    "overlapping blocks": (table_of(ONE, handles=2), "blocks overlap"),
    "key twice": (table_of(ONE * 2), "key b'a' twice"),
    "shares too much": (table_of(b"\5\1\1av"), "is damaged, or has a name past"),
    "long key": (table_bytes({b"a" * 600: b""}), "limit of 512 bytes"),
    "long value": (table_of(b"\0\1\xff\xff\xff\x7fa"), "entry past the limit"),
    "value past its block": (table_of(b"\0\1\x50a"), "runs past the end"),
    "endless number": (table_of(b"\xff" * 20), "number has no end"),
}


@pytest.mark.parametrize("fault", TABLES)
def test_refuses_a_damaged_table(fault, index):
    content, complaint = TABLES[fault]
    index.write_bytes(table_of(ONE))
    assert read_table(Location.of(index)) == {b"a": b"v"}
    index.write_bytes(content)
    with pytest.raises(ReloomError, match=complaint):
        read_table(Location.of(index))


@pytest.mark.parametrize("limit", ["MAX_TABLE_BYTES", "MAX_ENTRIES"])
def test_refuses_a_table_past_a_limit(limit, index, monkeypatch):
    monkeypatch.setattr(tf_table, limit, 10)
    with pytest.raises(ReloomError, match=r"limit .*10"):
        read_table(Location.of(index))


def merging(key, kind="Entry", **fields):
    """Protobuf merges messages that are laid end to end."""
    return lambda table: table.update({key: table[key] + message(kind)(**fields).SerializeToString()})


def first_piece(table):
    return min(key for key in table if key.startswith(b"\0" + WORDS))


def with_a_longer_first_axis(table):
    described = parse("Entry", table[WORDS], "")
    described.shape.dims[0].size += 1
    table[WORDS] = described.SerializeToString()


ENTRIES = {
    "no header": (lambda table: table.pop(b""), "has no header"),
    "big-endian": (merging(b"", "Header", byte_order=1), "not little-endian"),
    "newer": (merging(b"", "Header", version={"min_consumer": 2}), "format version 2"),
    "shard missing": (merging(b"", "Header", shards=2), r"data-00000-of-00002 is missing"),
    "not protobuf": (lambda table: table.update({BIAS: b"\xff"}), "not the protobuf message"),
    "shard number": (merging(BIAS, shard=1), "outside the data files"),
    "negative offset": (merging(BIAS, offset=-4), "outside the data files"),
    "offset past the end": (merging(BIAS, offset=1 << 60), "is cut short"),
    "overlap": (merging(BIAS, offset=4), "overlaps"),
    "size": (merging(BIAS, size=4), "but 4 bytes"),
    "rank": (merging(BIAS, shape={"dims": [{"size": 1}] * 8}), "at most 8 sizes"),
    "negative size": (merging(BIAS, shape={"dims": [{"size": -1}]}), "at most 8 sizes"),
    "huge shape": (merging(BIAS, shape={"dims": [{"size": 1 << 60}]}), "limit of 2.48"),
    "checksum": (merging(BIAS, crc=1), "its checksum is"),
    "piece missing": (lambda table: table.pop(first_piece(table)), "a piece of .* is missing"),
    "piece of another dtype": (
        lambda table: merging(first_piece(table), dtype=3)(table),
        "another shape or dtype",
    ),
    "gap between pieces": (with_a_longer_first_axis, "overlap or leave a gap"),
    "stray piece": (lambda table: table.pop(WORDS), "belong to no variable"),
}


@pytest.mark.parametrize("fault", ENTRIES)
def test_refuses_a_damaged_entry(fault, index):
    damage, complaint = ENTRIES[fault]
    with editing_table(index) as table:
        damage(table)
    with pytest.raises(ReloomError, match=complaint):
        read_all(index)


def test_refuses_data_cut_short(index):
    data = index.with_suffix(".data-00000-of-00001")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ReloomError, match="need 26,084 bytes, and it has 26,083"):
        read_bundle(Location.of(index))


def test_refuses_to_write_a_dtype_that_it_has_no_number_for():
    with pytest.raises(ReloomError, match="float8_e5m2"):
        bundle_files("model", [{"x": Zeros((1,), FLOAT8_E5M2)}])
