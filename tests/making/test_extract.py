"""peft loads what `extract` writes, and torch's SVD says whether it is the nearest."""

import json

import numpy as np
import peft
import pytest
import torch

import reloom
from reloom.tensor.nearest_low_rank import nearest_low_rank, squared_distance
from reloom.tensor.stored import from_array
from tests.files import assert_same_tensors, editing_tensors, tensors_in
from tests.making.conftest import moved, run
from tests.models import first_output, loaded
from tests.resilience.helpers import Stop


def adapted(base, adapter):
    return peft.PeftModel.from_pretrained(loaded(base), adapter).eval()


@pytest.mark.parametrize(
    "recipe",
    [
        "llama-bias",
        "llama-tied",
        "phi3",
        "gpt2",
        "bert",
        "t5",
        "qwen3_moe",
        "qwen3_next",
        "nemotron_h",
        "gpt_oss",
        "gemma3",
    ],
)
def test_a_full_rank_holds_the_whole_fine_tune(family, tmp_path, recipe):
    base, tuned = family(recipe, 1, by=0.02)
    report = reloom.extract(tuned, tmp_path / "lora", base=base, rank=40, check=True)
    assert report.steps[0]["held"] == pytest.approx(1)
    wanted = first_output(loaded(tuned))
    torch.testing.assert_close(first_output(adapted(base, tmp_path / "lora")), wanted, atol=1e-4, rtol=0)
    assert not torch.allclose(first_output(loaded(base)), wanted, atol=1e-2)


def test_it_is_the_nearest_and_says_how_near(family, tmp_path):
    base, tuned = family("phi3", 1)
    with editing_tensors(tuned) as tensors:
        tensors |= {name: tensor for name, tensor in tensors_in(base).items() if "o_proj" in name}
    reloom.convert(tuned, tmp_path / "run", "megatron", tp=2)
    flags = ["--base", base, "--rank", 3, "--linear-only", "--json"]
    report = json.loads(run("extract", tmp_path / "run", tmp_path / "lora", *flags).stdout)
    assert all("lora_" in name and "o_proj" not in name for name in tensors_in(tmp_path / "lora"))
    merged, held, total = adapted(base, tmp_path / "lora").merge_and_unload().state_dict(), 0, 0
    for name, start in tensors_in(base).items():
        change = (tensors_in(tuned)[name] - start).double()
        total += change.square().sum()
        if "_proj" in name:
            left, values, right = torch.linalg.svd(change, full_matrices=False)
            torch.testing.assert_close(merged[name], start + (left[:, :3] * values[:3] @ right[:3]).float())
            held += values[:3].square().sum()
    assert report["steps"][0]["held"] == pytest.approx(float(held / total), abs=1e-5)


def test_an_adapter_is_found_again(hf_folder, tmp_path):
    base = hf_folder("llama-tied")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(loaded(base), config).eval()
    model.save_pretrained(tmp_path / "lora")
    reloom.extract(tmp_path / "lora", tmp_path / "again", base=base, rank=2)
    assert tensors_in(tmp_path / "again").keys() == tensors_in(tmp_path / "lora").keys()
    torch.testing.assert_close(first_output(adapted(base, tmp_path / "again")), first_output(model))
    assert reloom.extract(tmp_path / "lora", tmp_path / "again", base=base, rank=2, resume=True).was_finished


@pytest.mark.parametrize(("decay", "size"), [(0.0, 1.0), (0.5, 1e-12), (1.0, 1e12), (None, 1.0)])
def test_a_wide_matrix_in_passes(decay, size, monkeypatch):
    monkeypatch.setattr("reloom.tensor.nearest_low_rank._EXACT_UP_TO", 0)
    monkeypatch.setattr("reloom.tensor.nearest_low_rank._BAND", 10_000)
    change = np.random.default_rng(0).normal(size=(150, 300))
    change *= (np.arange(150) < 2)[:, None] if decay is None else np.arange(1, 151)[:, None] ** -decay
    new, old = from_array((change * size).astype(np.float32)), from_array(np.zeros(change.shape, np.float32))
    found = nearest_low_rank(new, old, 5, squared_distance(new, old))
    best = np.square(np.linalg.svd(change, compute_uv=False))
    left_over = np.square(change - found.up.astype(float) @ found.down / size).sum()
    assert left_over - best[5:].sum() < 1e-3 * best[:5].sum()
    assert found.held / found.total == pytest.approx(1 - left_over / best.sum(), abs=1e-5)


def test_factors_that_were_solved_otherwise_are_not_mixed(family, tmp_path, monkeypatch):
    def with_other_signs(*arguments):
        found = nearest_low_rank(*arguments)
        return found._replace(up=-found.up, down=-found.down)

    base, tuned = family("llama-tied", 1)
    with pytest.raises(KeyboardInterrupt):
        reloom.extract(tuned, tmp_path / "lora", base=base, rank=2, progress=Stop())
    monkeypatch.setattr("reloom.steps.extract.nearest_low_rank", with_other_signs)
    reloom.extract(tuned, tmp_path / "lora", base=base, rank=2, resume=True)
    reloom.extract(tuned, tmp_path / "wanted", base=base, rank=2)
    assert_same_tensors(tensors_in(tmp_path / "lora"), tensors_in(tmp_path / "wanted"))


def test_refusals(hf_folder, tmp_path):
    base = hf_folder("llama-tied")
    tuned = moved(base, tmp_path / "tuned", 0)
    for source, flags, cause in (
        (base, [], "no LoRA to extract"),
        (hf_folder("llama"), [], "does not fit"),
        (tuned, ["--to", "hf"], "writes an adapter"),
        (tuned, ["--set", "rms_norm_eps=0.5"], "source-settings"),
    ):
        assert cause in run("extract", source, tmp_path / "out", "--base", base, "--rank", 2, *flags).stderr
    with editing_tensors(tuned) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.inf
    assert "NaN or infinity" in run("extract", tuned, tmp_path / "out", "--base", base, "--rank", 2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("target", [{"to": "megatron-lora", "accept": ["stock-builder"]}, {"for_": "vllm"}])
def test_other_forms_of_adapter(family, tmp_path, target):
    base, tuned = family("qwen3_moe", 1)
    with editing_tensors(tuned) as tensors:
        tensors |= {name: tensor for name, tensor in tensors_in(base).items() if "_proj" not in name}
    reloom.extract(tuned, tmp_path / "lora", base=base, rank=24, check=True, **target)
    reloom.convert(tmp_path / "lora", tmp_path / "merged", base=base)
    assert reloom.diff(tuned, tmp_path / "merged", atol=1e-6).equal
