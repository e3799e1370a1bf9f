"""`reloom.load` gives what `from_pretrained` would, or refuses."""

import subprocess
import sys

import pytest
import torch
import transformers

import reloom
from reloom import ReloomError
from tests.files import assert_same_tensors, editing_json, editing_tensors
from tests.models import DECODER, first_output, loaded, randomised
from tests.proving.cases import checkpoint


@pytest.fixture
def cohere(tmp_path):
    """A model that reloom has no table for."""
    randomised("CohereForCausalLM", **DECODER, head_dim=8).save_pretrained(tmp_path / "cohere")
    assert reloom.open(tmp_path / "cohere").architecture is None
    return tmp_path / "cohere"


@pytest.mark.parametrize(
    "recipe", ["llama-tied", "gpt2", "qwen2_moe", "deepseek_v3", "megatron-bert", "sarvam_moe"]
)
def test_it_is_the_model_that_transformers_loads_and_writes_nothing(recipe, hf_folder, tmp_path):
    source = hf_folder(recipe)
    reloom.convert(source, tmp_path / "out", "megatron-legacy", tp=2)
    files = set(tmp_path.rglob("*"))
    model, wanted = reloom.load(tmp_path / "out", experts_implementation="eager"), loaded(source)
    assert (type(model), model.training, set(tmp_path.rglob("*"))) == (type(wanted), False, files)
    assert_same_tensors(model.state_dict(), wanted.state_dict())
    assert len(list(model.parameters())) == len(list(wanted.parameters()))  # so tied weights are one
    assert torch.equal(first_output(model), first_output(wanted))


def test_it_generates_trains_and_saves(hf_folder, tmp_path):
    source = hf_folder("mixtral")
    with editing_json(source / "generation_config.json") as config:
        config |= {"max_new_tokens": 3, "min_new_tokens": 3}
    model, tokens = reloom.load(source), torch.tensor([[5, 6]])
    assert model.generate(tokens).shape == (1, 5)
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    model.save_pretrained(tmp_path / "saved")
    assert reloom.diff(source, tmp_path / "saved").equal


def test_the_dtype_is_the_checkpoints_unless_another_is_asked_for(hf_folder, tmp_path):
    reloom.convert(hf_folder("deepseek_v3"), tmp_path / "out", "megatron", dtype="bf16")
    model = reloom.load(tmp_path / "out")
    assert model.dtype == torch.bfloat16
    assert model.model.layers[1].mlp.gate.e_score_correction_bias.dtype == torch.float32
    assert reloom.load(tmp_path / "out", dtype=torch.float32).dtype == torch.float32


def test_other_keywords_go_to_transformers(cohere):
    model = reloom.load(cohere, attn_implementation="eager")
    assert model.config._attn_implementation == "eager"
    assert_same_tensors(model.state_dict(), loaded(cohere).state_dict())


def test_what_the_class_has_no_place_for_is_a_warning():
    with pytest.warns(UserWarning) as caught:
        reloom.load(checkpoint("megatron-deepseekv3-dist-mtp"))
    assert any("has no place for model.layers.2.eh_proj" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "would fill them at random: model.norm.weight"),
        (lambda tensors: tensors.update(extra=torch.ones(2)), "no place for extra"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(2)}), r"has the shape \[2\]"),
    ],
)
def test_no_weight_is_invented_or_lost(edit, message, cohere):
    with editing_tensors(cohere) as tensors:
        edit(tensors)
    with pytest.raises(ReloomError, match=message):
        reloom.load(cohere)


def test_a_checkpoints_own_code_never_runs(cohere):
    (cohere / "own.py").write_text(f"open({str(cohere / 'ran')!r}, 'w')")
    with editing_json(cohere / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    with pytest.warns(UserWarning, match="own code is not run"):
        assert isinstance(reloom.load(cohere), transformers.CohereForCausalLM)
    for settings in (
        {"architectures": ["Model"]},
        {"model_type": "own"},
        {"architectures": ["CohereConfig"]},
    ):
        with pytest.raises(ReloomError, match="never runs a checkpoint's own code"):
            reloom.load(cohere, set=settings)
    assert not (cohere / "ran").exists()


def test_a_file_that_shrinks_while_loading_is_named(hf_folder, monkeypatch):
    source = hf_folder("mixtral")
    monkeypatch.setattr(
        "reloom.live.load.Integrity.before", lambda *_: (source / "model.safetensors").write_text("")
    )
    with pytest.raises(ReloomError, match=r"model\.safetensors is cut short"):
        reloom.load(source)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small", "FacebookAI/roberta-base"])
def test_a_real_model_from_the_hub(name):
    model = reloom.load(name)
    assert_same_tensors(model.state_dict(), type(model).from_pretrained(name).state_dict())
    assert reloom.verify(name, name, atol=0).equal


def test_without_torch_the_error_names_the_extra():
    script = "import sys; sys.modules['torch'] = None; import reloom; reloom.stream"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "reloom.stream needs torch, which reloom's `torch` extra installs" in done.stderr
