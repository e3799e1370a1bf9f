"""Bridge's own conversions compute what transformers computes. This also holds the stand-ins to transformers."""

import functools

import pytest
import torch
from safetensors.torch import load_file

import reloom
from tests.files import editing_tensors
from tests.frameworks.bridge.judge import NEWEST, OLDER, MegatronError, bridge_imports, bridge_outputs
from tests.frameworks.bridge.tiny import FAMILIES, inputs_for, saved_with_tokenizer
from tests.models import loaded, token_ids

TOLERANCE = 5e-5


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """A family's Hugging Face folder, and the checkpoint that Bridge wrote from it."""

    @functools.cache
    def folders(family, release=NEWEST):
        source = saved_with_tokenizer(tmp_path_factory.mktemp(family) / "hf", family)
        bridge_imports(source, source.with_name("megatron"), release=release)
        return source, source.with_name("megatron")

    return folders


@torch.no_grad()
def error(family, source, checkpoint, **how):
    inputs = inputs_for(family)
    wanted = loaded(source)(**inputs).logits
    return (bridge_outputs(checkpoint, inputs, **how)["logits"][..., : wanted.shape[-1]] - wanted).abs().max()


@pytest.mark.parametrize("family", FAMILIES)
def test_bridge_reloads_what_it_imported(family, imported):
    release = OLDER if family == "gemma2" else NEWEST
    tp = 1 if family == "olmoe" else 2  # Bridge's norm over all heads cannot be sharded
    assert error(family, *imported(family, release), tp=tp, release=release) < TOLERANCE


@pytest.mark.parametrize(("family", "ep"), [("gpt_oss", 2), ("gemma3_text", 1), ("qwen3_vl", 1)])
def test_model_from_a_hugging_face_config(family, ep, imported):
    source, checkpoint = imported(family)
    assert error(family, source, checkpoint, hf_config=source, ep=ep) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "release"),
    [("llama", OLDER), *((family, NEWEST) for family in ("llama", "qwen3_moe", "deepseek_v3", "gpt_oss"))],
)
def test_what_bridge_wrote_converts_to_equal_tensors(family, release, imported, tmp_path):
    source, checkpoint = imported(family, release)
    reloom.convert(checkpoint, tmp_path / "back")
    got, wanted = (load_file(folder / "model.safetensors") for folder in (tmp_path / "back", source))
    if family == "gpt_oss":  # which Bridge always saves in bfloat16, but for the sinks
        wanted = {name: t if name.endswith(".sinks") else t.bfloat16() for name, t in wanted.items()}
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_bridge_loads_the_weights_that_reloom_wrote(family, tmp_path):
    source = saved_with_tokenizer(tmp_path / "hf", family)
    reloom.convert(source, tmp_path / "out", "megatron")
    assert error(family, source, tmp_path / "out", hf_config=source, tp=2) < TOLERANCE


def test_what_bridge_wrote_of_qwen3_next_converts(imported, tmp_path):
    source, checkpoint = imported("qwen3_next")
    assert not [
        warning for warning in reloom.convert(checkpoint, tmp_path / "back").warnings if "lacks" in warning
    ]
    got, wanted = (
        loaded(folder)(**inputs_for("qwen3_next")).logits for folder in (tmp_path / "back", source)
    )
    assert (got - wanted).abs().max() < TOLERANCE


@pytest.mark.parametrize(
    "recipe", ["llama3", "gpt2", "qwen3_moe", "deepseek_v3", "deepseek_v3-direct", "gpt_oss", "qwen3_next"]
)
def test_bridge_builds_the_model_from_what_reloom_wrote_for_it(recipe, hf_folder, tmp_path):
    source, inputs = hf_folder(recipe), {"input_ids": token_ids()}
    reloom.convert(source, tmp_path / "out", "megatron", for_="bridge", check=True)
    got = bridge_outputs(tmp_path / "out", inputs, tp=2)["logits"]
    assert (got[..., :101] - loaded(source)(**inputs).logits).abs().max() < TOLERANCE


def test_control_a_changed_vision_weight_shows(imported, tmp_path):
    right, _ = imported("qwen3_vl")
    wrong = saved_with_tokenizer(tmp_path / "hf", "qwen3_vl")
    with editing_tensors(wrong) as tensors:
        tensors["model.visual.blocks.0.attn.proj.weight"] *= -1
    bridge_imports(wrong, tmp_path / "megatron")
    assert error("qwen3_vl", right, tmp_path / "megatron") > 0.01


def test_control_unread_weights_are_an_error(imported):
    with pytest.raises(MegatronError, match=r"unexpected weights.*q_layernorm"):
        error("qwen3_moe", *imported("qwen3_moe"), qk_layernorm=False)
