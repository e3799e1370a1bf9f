"""Stored checksums, and copies that should be equal, in `diff` and in the source of `--check`."""

import zipfile

import pytest
import torch

import reloom
from reloom import ReloomError
from reloom.compare import sweep
from reloom.compare.inspection import inspect
from reloom.containers.torch_file import read_torch_file
from reloom.storage.local import LocalFiles
from reloom.storage.location import Location
from reloom.tensor import checks
from tests.files import editing_tensors, tensors_in
from tests.proving.cases import CASES, MODELS, checkpoint, copy_of, flip, flip_a_weight, unrecorded

CHECKSUMMED = (
    "megatron",
    "megatron-legacy",
    "tf-bert",
    "deepspeed-kernel",
    "deepspeed-torch",
    "deepspeed-zero",
)
SAMPLES = {CASES[name]["layout"]: name for name in reversed(MODELS) if CASES[name]["layout"] in CHECKSUMMED}


def assert_found(folder, complaint, tmp_path, **options):
    """Even against itself, where no value can differ."""
    result = reloom.diff(folder, folder, **options)
    assert (result.equal, result.tensors) == (False, [])
    assert {line[0] for line in result.damage if complaint in line} == {"A", "B"}, result.damage
    with pytest.raises(ReloomError, match=complaint):
        reloom.convert(folder, tmp_path / "out", check=True, **options)
    with pytest.raises(ReloomError, match=complaint) as refusal:  # since these bytes are read anyway
        reloom.convert(folder, tmp_path / "out", **options)
    assert refusal.value.code == "damaged" and not (tmp_path / "out").exists()
    with pytest.raises(ReloomError, match=complaint):
        reloom.load(folder, **options)
    assert any(complaint in line for line in inspect(folder, options, values=True)["values"]["damage"])


def as_torch_file(folder):
    torch.save(tensors_in(folder), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    return folder / "pytorch_model.bin"


@pytest.mark.parametrize("name", [*SAMPLES.values(), *(name for name in MODELS if "zero3" in name)])
def test_a_flipped_bit_is_found_by_its_checksum(name, tmp_path):
    folder = copy_of(name, tmp_path)
    file = flip_a_weight(folder, reloom.open(folder, **unrecorded(name)))
    assert_found(folder, file.name, tmp_path, **unrecorded(name))
    result = reloom.diff(checkpoint(name), folder, **unrecorded(name))
    assert [tensor.count for tensor in result.tensors] == [1]
    assert [line[0] for line in result.damage if "checksum" in line] == ["B"]


def test_a_flipped_bit_is_found_in_a_hugging_face_torch_file(hf_folder, tmp_path):
    folder = hf_folder("llama-tied")
    as_torch_file(folder)
    assert reloom.diff(folder, folder).equal
    flip_a_weight(folder, reloom.open(folder))
    assert_found(folder, "checksum", tmp_path)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [("megatron-llama-legacy-tp2", "*/mp_rank_00/*.pt"), ("megatron-llama-dist-tp2-pp2", "*/common.pt")],
)
def test_a_flipped_bit_is_found_among_pickled_settings(name, pattern, tmp_path):
    folder = copy_of(name, tmp_path)
    file = next(folder.glob(pattern))
    flip(file, file.read_bytes().index(b"rotary_base"))
    with pytest.raises(ReloomError, match="checksum"):
        reloom.diff(checkpoint(name), folder)


def rewrite(file, tensor):
    """Changes one value of a tensor in a torch file, and mends the checksum."""
    flip(file, tensor.offset)
    with zipfile.ZipFile(file) as archive:
        members = {}
        for entry in archive.infolist():
            with archive.open(entry) as member:
                member._expected_crc = None
                members[entry.filename] = member.read()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("name", "rank", "tensor", "complaint"),
    [
        (
            "megatron-llama-legacy-tp2",
            "01",
            "decoder.final_layernorm.weight",
            "final_layernorm.weight should be",
        ),
        (
            "megatron-mixtral-legacy-ep2",
            "00_001",
            "decoder.layers.1.mlp.router.weight",
            "router.weight should be",
        ),
        ("megatron-mixtral-legacy-ep2", "00_001", "output_layer.weight", "output_layer.weight should be"),
        ("megatron-gpt2-legacy-tp2-pp2", "01_001", "output_layer.weight", "should be a copy of embedding"),
    ],
)
def test_unequal_replicas_are_found(name, rank, tensor, complaint, tmp_path):
    folder = copy_of(name, tmp_path)
    file = next(folder.glob(f"*/mp_rank_{rank}/model_optim_rng.pt"))
    rewrite(file, read_torch_file(Location.of(file)).content["model"][tensor])
    assert_found(folder, complaint, tmp_path)
    assert not any("checksum" in line for line in reloom.diff(checkpoint(name), folder).damage)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A torch file whose tensors span many tasks, so that checksums are joined from parts."""
    monkeypatch.setattr(sweep, "TASK_BYTES", 200_000)
    folder = tmp_path / "large"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "novel"}')
    flat = torch.randn(600_000, generator=torch.Generator().manual_seed(0))
    tensors = {
        "plain": flat.view(600, 1000).clone(),
        "turned": flat.view(1000, 600).clone().T,
        "part": flat[999:-9],
    }
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder


@pytest.mark.parametrize("offset", [0, 3995, 3996, 1_234_567, 2_399_999])
@pytest.mark.parametrize("storage", [0, 1, 2])
@pytest.mark.parametrize("check", [False, True])
def test_checksums_joined_from_parts_miss_no_byte(check, storage, offset, large, tmp_path):
    file = large / "pytorch_model.bin"
    member = next(m for m in read_torch_file(Location.of(file)).members if m.name.endswith(f"data/{storage}"))
    flip(file, member.offset + offset)
    with pytest.raises(ReloomError, match=f"data/{storage} is damaged"):
        reloom.convert(large, tmp_path / "out", check=check)


def test_checksums_take_no_second_read(large, tmp_path, monkeypatch):
    reloom.convert(large, tmp_path / "out")
    counts, real = [], LocalFiles.read_ranges

    def counting(self, path, ranges):
        ranges = list(ranges)
        counts.extend(len(buffer) for _, buffer in ranges if path.endswith(".bin"))
        real(self, path, ranges)

    monkeypatch.setattr(LocalFiles, "read_ranges", counting)
    result = reloom.diff(large, tmp_path / "out")
    assert (result.equal, result.checks) == (True, 3)
    assert 1 <= sum(counts) / (3 * 2_400_000) < 1.1
    counts.clear()
    reloom.convert(large, tmp_path / "again")
    assert 1 <= sum(counts) / (3 * 2_400_000) < 1.1


def test_a_damaged_tensor_can_be_dropped(large, tmp_path):
    file = large / "pytorch_model.bin"
    flip(file, read_torch_file(Location.of(file)).content["plain"].offset)
    assert reloom.convert(large, tmp_path / "out", drop=["plain"], accept=["unknown-model"]).tensors == 2


def test_blocks_of_unequal_sizes_are_compared_to_the_last_value(altering, monkeypatch):
    monkeypatch.setattr(checks, "BLOCK_BYTES", 52)
    monkeypatch.setattr(sweep, "TASK_BYTES", 1000)
    with altering() as (a, b, tensors):
        tensors["model.embed_tokens.weight"][100, 23] += 1
        tensors["model.embed_tokens.weight"][57, 13] += 2
    [found] = reloom.diff(a, b).tensors
    assert (found.count, found.first_position, found.largest_error) == (2, (57, 13), pytest.approx(2))


def test_a_tied_head_that_is_not_its_embedding_is_found(hf_folder, tmp_path):
    folder = hf_folder("bert")
    with editing_tensors(folder) as tensors:
        tensors["cls.predictions.decoder.bias"] = tensors["cls.predictions.bias"] + 1
    assert_found(folder, "should be a copy of", tmp_path)
