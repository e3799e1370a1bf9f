"""`stream` from a checkpoint and from one process. tests/frameworks has the sharded models."""

import peft
import pytest
import torch

import reloom
from tests.files import assert_same_tensors, tensors_in
from tests.megatron.runs import golden
from tests.models import first_output, loaded, saved


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.parametrize("case", ["deepseekv3-dist-mtp", "gpt2-legacy-tp2-pp2"])
def test_it_yields_what_convert_writes(case, dtype, tmp_path):
    report = reloom.convert(golden(case), tmp_path / "hf", dtype=dtype)
    streamed = dict(reloom.stream(golden(case), dtype=dtype))
    assert list(streamed) == list(report.origins)
    assert_same_tensors(streamed, tensors_in(tmp_path / "hf"))


def test_another_live_model_is_refused():
    with pytest.raises(reloom.ReloomError, match="not a Linear"):
        reloom.stream(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(("recipe", "method"), [("qwen3", "fp8"), ("llama", "fp8-row"), ("gpt_oss", "mxfp4")])
def test_it_quantises_as_convert_does(recipe, method, tmp_path):
    sizes = (256, 384, 64) if method == "fp8" else (160, 288, 8)
    folder = saved(
        tmp_path / "hf",
        recipe,
        **dict(zip(("hidden_size", "intermediate_size", "head_dim"), sizes, strict=True)),
    )
    reloom.convert(folder, tmp_path / "out", quantize=method)
    written = tensors_in(tmp_path / "out")
    assert_same_tensors(dict(reloom.stream(folder, quantize=method)), written)
    assert_same_tensors(dict(reloom.stream(loaded(folder), like=tmp_path / "out")), written)


@pytest.mark.parametrize(
    "recipe", ["gpt2", "llama-tied", "mixtral", "nemotron_h-experts", "minimax_m2", "gemma3", "bert"]
)
def test_a_transformers_model_in_memory_is_what_it_saves(recipe, hf_folder, tmp_path):
    model = loaded(folder := hf_folder(recipe))
    assert_same_tensors(dict(reloom.stream(model, bucket_size="10kB")), dict(reloom.stream(folder)))
    report = reloom.convert(model, tmp_path / "out", check=True)
    assert report.source_layout == "live"
    assert torch.equal(first_output(loaded(tmp_path / "out")), first_output(model))


def test_the_plan_is_made_again_when_the_model_changes(hf_folder):
    model = loaded(hf_folder("llama"))
    assert {tensor.dtype for _, tensor in reloom.stream(model)} == {torch.float32}
    assert {tensor.dtype for _, tensor in reloom.stream(model.bfloat16())} == {torch.bfloat16}


def test_a_tie_that_the_live_model_has_lost_is_refused(hf_folder):
    model = loaded(hf_folder("llama-tied"))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    with pytest.raises(reloom.ReloomError, match="no longer the embedding"):
        reloom.stream(model)
    streamed = dict(reloom.stream(model, set={"tie_word_embeddings": False}))
    assert torch.equal(streamed["lm_head.weight"], model.lm_head.weight)


def test_a_second_save_is_never_taken_for_finished(hf_folder, tmp_path):
    model = loaded(hf_folder("llama"))
    reloom.convert(model, tmp_path / "out")
    with pytest.raises(reloom.ReloomError, match="resume= applies to a checkpoint"):
        reloom.convert(model, tmp_path / "out", resume=True)
    model.model.norm.weight.data += 1
    reloom.convert(model, tmp_path / "out", overwrite=True)
    assert torch.equal(tensors_in(tmp_path / "out")["model.norm.weight"], model.model.norm.weight)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True, "modules_to_save": ["norm"]}, {"target_modules": ["embed_tokens", "q_proj"]}],
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_live_lora_is_merged(options, hf_folder):
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False} | options
    model = peft.get_peft_model(loaded(folder := hf_folder("llama")), peft.LoraConfig(**settings))
    streamed = dict(reloom.stream(model))
    with model.disable_adapter():
        assert_same_tensors(dict(reloom.stream(model)), tensors_in(folder))
    model.merge_adapter()
    torch.testing.assert_close(dict(reloom.stream(model)), streamed)
    model.unmerge_adapter()
    torch.testing.assert_close(streamed, model.merge_and_unload().state_dict())


@pytest.mark.parametrize("recipe", ["gemma3", "nemotron_h", "gpt_neox"])
def test_dcp_has_the_names_that_are_in_memory(recipe, hf_folder, tmp_path):
    report = reloom.convert(folder := hf_folder(recipe), tmp_path / "dcp", "dcp", check=True)
    assert set(report.origins) == {f"model.{name}" for name in loaded(folder).state_dict()}
