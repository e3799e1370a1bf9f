"""The shortcuts for checkpoints of many chunks find what plain reading does, in files that torch's ranks wrote."""

import pickle

import pytest
import torch

import reloom
from benchmarks.dcp_files import write_sparse_fsdp
from reloom.containers import dcp, dcp_chunks
from reloom.containers.dcp_metadata import Places, unpickle_records
from reloom.storage.location import Location
from tests.files import GOLDEN
from tests.proving.cases import flip
from tests.state.cases import assert_has_the_state_of, checkpoint, unrecorded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SAVED = ["fsdp-llama-dp2-tp2", "fsdp-qwen3moe-w3", "megatron-mixtral-dist-tp2-ep2"]


def read_both_ways(folder, monkeypatch):
    plain = dcp.read_dcp(Location.of(folder), lambda key: False)
    monkeypatch.setattr(dcp, "_QUICKLY_READ_BYTES", 0)
    assert dcp.read_dcp(Location.of(folder), lambda key: False) == plain


def share_found_as_records(file):
    places = unpickle_records(file.read_bytes(), file, 10**9).fields["storage_data"].values()
    found = sum(len(run) for run in places if isinstance(run, Places))
    return found / (found + sum(not isinstance(run, Places) for run in places))


@pytest.mark.parametrize("name", SAVED)
def test_what_real_ranks_wrote(name, monkeypatch):
    [file] = (GOLDEN / name).rglob(".metadata")
    read_both_ways(file.parent, monkeypatch)
    if name.startswith("fsdp"):  # Megatron's records share their parts, and are left to the plain reader
        assert share_found_as_records(file) > 0.4


def test_a_tensor_of_many_chunks_converts_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp, "_MANY_CHUNKS", 2)
    name, out = "fsdp-llama-dp2-tp2", tmp_path / "out"
    options = {"optimizer": True, "global_batch_size": 4, "check": True, "tp": 2, **unrecorded(name)}
    reloom.convert(checkpoint(name), out, "megatron", **options)
    assert_has_the_state_of(name, out)


def test_offsets_past_four_gigabytes_and_a_part_that_is_used_again(tmp_path, monkeypatch):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    config |= {"vocab_size": 400_001, "hidden_size": 8192, "intermediate_size": 64, "num_attention_heads": 8}
    write_sparse_fsdp(folder := tmp_path / "sparse", config, ranks=7)
    assert share_found_as_records(folder / ".metadata") > 0.8
    with monkeypatch.context() as patch:
        read_both_ways(folder, patch)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    entries = metadata.state_dict_metadata
    entries["model.lm_head.weight"].chunks = entries["model.model.embed_tokens.weight"].chunks[:]
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    read_both_ways(folder, monkeypatch)


def test_chunks_that_begin_alike_are_parsed_once_and_each_is_checked(tmp_path, monkeypatch):
    values = {name: torch.rand(5, 5) for name in "abc"}
    torch.distributed.checkpoint.save(values, checkpoint_id=tmp_path, no_dist=True)
    parsed, parse = [], dcp_chunks.read_torch_zip
    monkeypatch.setattr(dcp_chunks, "_forms", {})
    monkeypatch.setattr(dcp_chunks, "read_torch_zip", lambda *place: parsed.append(place) or parse(*place))
    [file] = tmp_path.glob("*.distcp")
    flip(file, file.read_bytes().index(values["c"].numpy().tobytes()))
    found = dcp.read_dcp(Location.of(tmp_path), lambda key: False)
    for chunk in found.chunks[:2]:
        chunk.run()
        assert (chunk().read() == values[chunk.key].numpy()).all()
    with pytest.raises(reloom.ReloomError, match="its checksum is"):
        found.chunks[2].run()
    assert len(parsed) == 1
