"""State dicts as training scripts leave them, with and without a table, and settings as people type them."""

import json
import re

import pytest
import torch

import reloom
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, tensors_in
from tests.models import DECODER, build, first_output, loaded, randomised


@pytest.fixture
def untabled(tmp_path):
    randomised("Starcoder2ForCausalLM", **DECODER, tie_word_embeddings=False).save_pretrained(
        tmp_path / "untabled"
    )
    assert reloom.open(tmp_path / "untabled").architecture is None
    return tmp_path / "untabled"


@pytest.fixture(params=["table", "no table"])
def either(request, hf_folder):
    return hf_folder("qwen2") if request.param == "table" else request.getfixturevalue("untabled")


def rename(folder, change):
    with editing_tensors(folder) as tensors:
        renamed = {change(name): tensors.pop(name) for name in list(tensors)}
        tensors |= {name: tensor for name, tensor in renamed.items() if name}
    return folder


def convert(source, **options):
    return reloom.convert(source, source.with_name("out"), **options)


def refused(source, cause, **options):
    with pytest.raises(reloom.ReloomError, match=cause) as refusal:
        convert(source, **options)
    return str(refusal.value)


def test_control_a_whole_model_has_no_warning(either):
    assert convert(either).warnings == []


@pytest.mark.parametrize("prefix", ["_forward_module.model.", "module.net.", "_fsdp_wrapped_module."])
def test_a_wrappers_prefix_goes(prefix, either, tmp_path):
    wanted = tensors_in(either)
    convert(rename(either, lambda name: prefix + name))
    assert_same_tensors(tensors_in(tmp_path / "out"), wanted)


def test_tensors_that_zero_3_left_empty(either):
    with editing_tensors(either) as tensors:
        tensors |= {name: torch.zeros(0) for name, tensor in tensors.items() if tensor.ndim == 2}
    refused(either, "empty.*ZeRO 3")


@pytest.mark.parametrize(
    ("gone", "words"),
    [
        ("layers.2.self_attn.v_proj", "model.layers.2.self_attn.v_proj"),
        ("layers.1.", "model.layers.1."),
        ("layers.3.", "model.layers.3."),
        ("embed_tokens|lm_head", "model.embed_tokens.weight"),
    ],
)
def test_what_a_model_without_a_table_lacks_is_named(gone, words, untabled):
    rename(untabled, lambda name: None if re.search(gone, name) else name)
    refused(untabled, f"at random: {words}")


@pytest.mark.parametrize("name", ["LLaMAForCausalLM", "FSDPLlamaForCausalLM"])
def test_other_spellings_of_the_class(name, hf_folder):
    with editing_json((source := hf_folder("llama-tied")) / "config.json") as config:
        config["architectures"] = [name]
    assert convert(source, to="megatron").config["architectures"] == ["LlamaForCausalLM"]


def test_an_index_that_lists_a_tensor_which_the_model_does_not_need(tmp_path):
    build("qwen2").save_pretrained(source := tmp_path / "in", max_shard_size="20kB")
    with editing_json(source / "model.safetensors.index.json") as index:
        index["weight_map"]["mtp.fc.weight"] = max(index["weight_map"].values())
    assert "mtp.fc.weight" in convert(source).dropped
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(source))


@pytest.mark.parametrize(
    ("attribute", "head"), [("rwtransformer.", "v_head"), ("model.", "value_head"), ("model.", "score")]
)
def test_a_reward_model_becomes_a_classifier(attribute, head, hf_folder, tmp_path):
    source, weight = hf_folder("qwen2"), torch.randn(1, 24)
    wanted = first_output(loaded(source).model)[:, -1] @ weight.T
    rename(source, lambda name: name.startswith("model.") and attribute + name.removeprefix("model."))
    with editing_tensors(source) as tensors:
        tensors[f"{head}.weight"] = weight
    convert(source)
    assert torch.allclose(first_output(loaded(tmp_path / "out")), wanted, atol=1e-6)


def test_a_value_head_that_fits_no_classifier_goes_as_advised(hf_folder, tmp_path):
    wanted = tensors_in(source := hf_folder("qwen2"))
    with editing_tensors(rename(source, lambda name: f"pretrained_model.{name}")) as tensors:
        tensors |= {"v_head.summary.weight": torch.ones(1, 24), "v_head.summary.bias": torch.ones(1)}
    refused(source, r"(?s)v_head\.summary.*--drop GLOB")
    convert(source, drop=["v_head.*"])
    assert_same_tensors(tensors_in(tmp_path / "out"), wanted)


def test_a_tied_head_that_the_config_does_not_declare_and_the_advice(hf_folder, tmp_path):
    with editing_json((source := hf_folder("llama-tied")) / "config.json") as config:
        config["tie_word_embeddings"] = False
    key, value = re.search(r"--set (\w+)=(\w+)", refused(source, "lm_head")).groups()
    convert(source, set={key: json.loads(value)})
    assert loaded(tmp_path / "out").lm_head.weight.shape == (101, 24)


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("eos_token_id", "1,2", [1, 2]),
        ("eos_token_id", "(1, 2)", [1, 2]),
        ("hidden_act", "SiLU", "silu"),
        ("model_type", "Mistral", "mistral"),
        ("use_cache", "False", False),
        ("architectures", "LlamaForCausalLM", ["LlamaForCausalLM"]),
    ],
)
def test_a_plain_slip_in_a_setting_is_mended(key, typed, meant, hf_folder, tmp_path):
    convert(hf_folder("llama-tied"), set={key: typed})
    assert config_of(tmp_path / "out")[key] == meant
    assert loaded(tmp_path / "out").config.model_type == config_of(tmp_path / "out")["model_type"]


@pytest.mark.parametrize(
    ("key", "typed", "cause"),
    [
        ("pad_token_id", 99999, "the vocabulary has 101 tokens"),
        ("eos_token_id", [2, 101], "the vocabulary has 101 tokens"),
        ("bos_token_id", "1,2", "a whole number"),
        ("eos_token_id", "</s>", "a whole number"),
        ("hidden_act", "swiglu", "no such activation"),
        ("use_cache", "perhaps", "true or false"),
        ("attention_dropout", "0,1", "a number"),
    ],
)
def test_a_setting_that_transformers_could_not_load_is_refused(key, typed, cause, either):
    refused(either, f"--set {key}=.*{cause}", set={key: typed})


def test_an_unmerged_adapter_is_called_one(either):
    with editing_tensors(rename(either, lambda name: f"base_model.model.{name}")) as tensors:
        tensors["base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight"] = torch.ones(2, 24)
    refused(either, "PEFT adapter")
