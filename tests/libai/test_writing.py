"""T5 and mT5 from transformers, to LiBai and back."""

import numpy as np
import pytest
import torch
import transformers
import yaml

import reloom
from reloom.containers.oneflow import read_oneflow
from reloom.storage.location import Location
from tests.files import GOLDEN, config_of, editing_json, editing_tensors, tensors_in
from tests.libai.runs import TOLERANCE, saved_t5
from tests.models import first_output, loaded, saved

GATED = {"mlp": "gated-gelu"}
VARIANTS = {  # each with LiBai's model_type and tie_word_embeddings
    "original": ({"num_layers": 11}, "t5", True),
    "unscaled": ({"scaled": False}, "t5", False),
    "flan": (GATED | {"scaled": False, "own_head": True}, "mt5", False),
    "gated-tied": (GATED, "mt5", True),
    "gated-scaled-own-head": (GATED | {"own_head": True}, "mt5", True),
    "mt5": (GATED | {"stem": "MT5", "scaled": False, "own_head": True}, "mt5", False),
    "mt5-tied": (GATED | {"stem": "MT5"}, "mt5", False),
}


def stored(run):
    return {name: t.read() for name, t in read_oneflow(Location.of(run / "model_final/model")).items()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_kind_of_head_keeps_its_logits(variant, tmp_path):
    settings, model_type, flag = VARIANTS[variant]
    source = saved_t5(tmp_path / "in", **settings)
    reloom.convert(source, tmp_path / "hf", check=True)
    reloom.convert(source, tmp_path / "run", "libai", check=True)
    cfg = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["model"]["cfg"]
    assert (cfg["model_type"], cfg["tie_word_embeddings"]) == (model_type, flag)
    reloom.convert(tmp_path / "run", tmp_path / "back")
    assert config_of(tmp_path / "back")["architectures"] == config_of(source)["architectures"]
    (tmp_path / "run/reloom.json").unlink()
    reloom.convert(tmp_path / "run", tmp_path / "unaided")
    wanted = first_output(loaded(source))
    for name in ("hf", "back"):
        assert torch.equal(first_output(loaded(tmp_path / name)), wanted)
    assert (first_output(loaded(tmp_path / "unaided")) - wanted).abs().max() < TOLERANCE


@pytest.mark.parametrize("case", ["libai-t5", "libai-mt5"])
def test_tensors_are_written_as_libai_wrote_them(case, tmp_path):
    reloom.convert(GOLDEN / case / "checkpoint", tmp_path / "hf")
    reloom.convert(tmp_path / "hf", tmp_path / "run", "libai")
    ours, theirs = stored(tmp_path / "run"), stored(GOLDEN / case / "checkpoint")
    assert sorted(ours) == sorted(f"m{name}" for name in theirs)
    assert all(np.array_equal(ours[f"m{name}"], array) for name, array in theirs.items())
    assert [entry.name for entry in (tmp_path / "run/model_final").iterdir()] == ["model"]


def test_scale_decoder_outputs_wins_over_tie_word_embeddings(hf_folder):
    source = hf_folder("t5")
    scaled = first_output(loaded(source))
    with editing_json(source / "config.json") as config:
        config |= {"tie_word_embeddings": True, "scale_decoder_outputs": False}
    assert torch.allclose(first_output(loaded(source)), scaled * 24**0.5, atol=1e-4)
    arch = reloom.open(source).architecture
    assert arch.tied and not arch.scaled_logits


def test_the_unused_cross_attention_bias_is_a_named_drop(hf_folder, tmp_path):
    source, name = hf_folder("t5"), "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    with editing_tensors(source) as tensors:
        tensors[name] = torch.ones(12, 4)
    assert list(reloom.convert(source, tmp_path / "run", "libai").dropped) == [name]


@pytest.mark.parametrize(("dtype", "kept"), [("fp16", "float16"), ("bf16", "float32")])
def test_only_bfloat16_is_widened(dtype, kept, hf_folder, tmp_path):
    reloom.convert(hf_folder("t5"), tmp_path / "narrow", dtype=dtype)
    report = reloom.convert(tmp_path / "narrow", tmp_path / "run", "libai", check=True)
    assert ("widened to float32" in "".join(report.changes)) == (dtype == "bf16")
    words = stored(tmp_path / "run")["mt5_model.embedding.word_embeddings.weight"]
    assert words.dtype.name == kept
    assert np.array_equal(words, tensors_in(tmp_path / "narrow")["shared.weight"].float())


INEXPRESSIBLE = {
    "decoder_layers is 2, but would become 3": {"num_decoder_layers": 2},
    "relative_distance is 64, but would become 128": {"relative_attention_max_distance": 64},
    "tied is False": {"own_head": True, "scaled": False},
    "activation is 'silu'": {"mlp": "gated-silu"},
    "activation is 'gelu'": {"mlp": "gelu"},
}


@pytest.mark.parametrize("message", INEXPRESSIBLE)
def test_what_libai_cannot_express_is_refused_by_name(message, tmp_path):
    source = saved_t5(tmp_path / "in", **INEXPRESSIBLE[message])
    with pytest.raises(reloom.ReloomError, match=message):
        reloom.convert(source, tmp_path / "run", "libai")
    reloom.convert(source, tmp_path / "hf")
    assert torch.equal(first_output(loaded(tmp_path / "hf")), first_output(loaded(source)))


@pytest.mark.parametrize(
    ("recipe", "class_name", "message"), [("bert", None, "T5 and mT5 only"), ("t5", "T5Model", "no LM head")]
)
def test_other_models_are_refused(recipe, class_name, message, tmp_path):
    with pytest.raises(reloom.ReloomError, match=message):
        reloom.convert(saved(tmp_path / "in", recipe, class_name), tmp_path / "run", "libai")


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_models_come_back_and_generate_the_same_text(name, tmp_path):
    def answer(folder):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        inputs = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
        tokens = loaded(folder).generate(**inputs, max_new_tokens=12)
        return tokenizer.decode(tokens[0], skip_special_tokens=True)

    reloom.convert(name, tmp_path / "run", "libai")
    (tmp_path / "run/reloom.json").unlink()
    reloom.convert(tmp_path / "run", tmp_path / "back")
    assert "Haus" in answer(tmp_path / "back") == answer(name)
