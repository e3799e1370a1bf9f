"""`convert --check` fails, and publishes nothing, when the files are not the plan."""

import shutil
from pathlib import Path

import pytest
import torch

import reloom
from reloom import ReloomError
from reloom.compare import check as readback
from tests.files import editing_json, editing_tensors
from tests.proving.cases import WRITTEN, flip, flip_a_weight, source_for


@pytest.fixture
def failure(monkeypatch, tmp_path):
    """The complaint about a conversion whose files `fault` alters just before they are read back."""

    def of(fault, source, *arguments, **options):
        real = readback.check_output

        def altered(model, source, layout, folder, *rest):
            fault(Path(str(folder)))
            return real(model, source, layout, folder, *rest)

        monkeypatch.setattr(readback, "check_output", altered)
        before = set(tmp_path.iterdir())
        with pytest.raises(ReloomError, match="--check failed") as refusal:
            reloom.convert(source, tmp_path / "out", *arguments, check=True, **options)
        assert set(tmp_path.iterdir()) == before
        return str(refusal.value)

    return of


@pytest.mark.parametrize("layout", WRITTEN)
def test_one_wrong_bit_is_found_in_every_layout(layout, failure):
    source = source_for(layout)
    complaint = failure(lambda folder: flip_a_weight(folder, reloom.open(source)), source, layout)
    assert "attention.output.weight reads back with other values" in complaint or "checksum" in complaint


def test_one_wrong_bit_is_found_after_a_cast(failure, hf_folder):
    complaint = failure(
        lambda folder: flip(folder / "model.safetensors", -2), hf_folder("qwen2"), dtype="bf16"
    )
    assert "reads back with other values" in complaint


@pytest.mark.parametrize(
    ("recipe", "key", "value", "complaint"),
    [
        ("llama-tied", "rms_norm_eps", 0.5, "norm_eps is 0.0001, but reads back as 0.5"),
        ("llama-tied", "hidden_size", 48, "cannot be read back"),
    ],
)
def test_a_wrong_setting_is_found(recipe, key, value, complaint, failure, hf_folder):
    def fault(folder):
        with editing_json(folder / "config.json") as config:
            config[key] = value

    assert complaint in failure(fault, hf_folder(recipe))


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "the output lacks model.norm.weight"),
        (lambda tensors: tensors.update(extra=torch.ones(2)), "tensors that the source lacks: extra"),
        (
            lambda tensors: tensors.update({"model.norm.weight": tensors["model.norm.weight"].double()}),
            "is float32 [24], but reads back as float64 [24]",
        ),
    ],
)
def test_a_model_with_no_table_is_checked_by_name(edit, complaint, failure, hf_folder):
    def fault(folder):
        with editing_tensors(folder) as tensors:
            edit(tensors)

    assert complaint in failure(fault, hf_folder("llama-tied"), set={"model_type": "novel"})


def test_a_wrong_tokenizer_file_is_found(failure, hf_folder):
    source = hf_folder("llama-tied")
    (source / "vocab.txt").write_text("one\ntwo\n")
    assert "vocab.txt differs" in failure(lambda folder: flip(folder / "vocab.txt", 0), source)


def test_a_missing_rank_is_found(failure, hf_folder):
    def fault(folder):
        shutil.rmtree(next(folder.glob("*/mp_rank_01")))

    assert "mp_rank_01" in failure(fault, hf_folder("llama-tied"), "megatron-legacy", tp=2)


def test_nan_is_equal_to_itself(hf_folder, tmp_path):
    source = hf_folder("llama-tied")
    with editing_tensors(source) as tensors:
        tensors["model.norm.weight"][:3] = torch.tensor([torch.nan, torch.inf, -0.0])
    reloom.convert(source, tmp_path / "out", "megatron", dtype="bf16", check=True)
    reloom.convert(source, tmp_path / "same", "megatron", check=True)
    assert reloom.diff(source, tmp_path / "same").equal
    assert reloom.diff(source, tmp_path / "out", rtol=2**-7).equal
