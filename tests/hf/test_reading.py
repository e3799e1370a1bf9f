import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import reloom
from reloom.opening.hub import locate
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, tensors_in
from tests.models import LLAMA3, build, first_output, loaded, saved

INDEX = "model.safetensors.index.json"


def converted(source, **options):
    out = source.parent / "out" if source.is_dir() else source.parent.parent / "out"
    return out, reloom.convert(source, out, **options)


def refused(source, cause, **options):
    with pytest.raises(reloom.ReloomError, match=cause):
        converted(source, **options)
    assert not (source.parent / "out").exists()


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.parametrize("shards", [1, 3])
def test_torch_files(shards, as_zip, hf_folder):
    source = hf_folder("llama-tied")
    wanted, state = tensors_in(source), build("llama-tied").state_dict()
    (source / "model.safetensors").unlink()
    save = partial(torch.save, _use_new_zipfile_serialization=as_zip)
    if shards == 1:
        save(state, source / "pytorch_model.bin")
    else:
        files = {name: f"pytorch_model-{n % 3 + 1:05d}-of-00003.bin" for n, name in enumerate(state)}
        for file in set(files.values()):
            save({name: state[name] for name in state if files[name] == file}, source / file)
        (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    out, report = converted(source)
    assert_same_tensors(tensors_in(out), wanted)
    assert "tied" in report.dropped["lm_head.weight"]


@pytest.fixture
def sharded(tmp_path):
    build("qwen2").save_pretrained(tmp_path / "in", max_shard_size="30kB")
    return tmp_path / "in"


@pytest.mark.parametrize("entry", ["config.json", INDEX, "model-00002-*"])
def test_any_file_stands_for_the_whole_model(entry, sharded):
    assert_same_tensors(tensors_in(converted(next(sharded.glob(entry)))[0]), tensors_in(sharded))


@pytest.mark.parametrize("entry", [INDEX, "model-00002-*"])
def test_a_missing_shard_or_index_is_refused(entry, sharded):
    (file := next(sharded.glob(entry))).unlink()
    refused(sharded, f"{file.name} is missing")


def test_an_index_and_its_shard_must_agree(sharded):
    file = next(sharded.glob("model-00002-*"))
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"stowaway": torch.ones(1)}, file)
    refused(sharded, f"{file.name} holds stowaway")
    save_file(dict(list(tensors.items())[1:]), file)
    refused(sharded, f"{file.name} lacks {next(iter(tensors))}")


def test_old_names_and_stale_buffers(hf_folder):
    source = hf_folder("bert")
    wanted = first_output(loaded(source))
    with editing_tensors(source) as tensors:
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace("weight", "gamma").replace("bias", "beta")] = tensors.pop(name)
        tensors["bert.embeddings.position_ids"] = torch.arange(48)[None]
    out, report = converted(source)
    assert torch.equal(first_output(loaded(out)), wanted)
    assert "stale" in report.dropped["bert.embeddings.position_ids"]
    assert report.origins["bert.embeddings.LayerNorm.weight"] == ["bert.embeddings.LayerNorm.gamma"]


def test_names_without_the_base_models_prefix(hf_folder):
    source = hf_folder("gpt2")
    wanted = tensors_in(source)
    save_file(
        {name.removeprefix("transformer."): t for name, t in wanted.items()}
        | {"h.0.attn.bias": torch.ones(1)},
        source / "bare.safetensors",
    )
    assert_same_tensors(tensors_in(converted(source / "bare.safetensors")[0]), wanted)


def test_heads_are_decided_from_the_tensors(hf_folder):
    source = hf_folder("bert")
    with editing_json(source / "config.json") as config:
        config["architectures"] = ["BertForMaskedLM"]
    assert config_of(converted(source)[0])["architectures"] == ["BertForPreTraining"]


def test_a_tied_head_that_differs_is_kept(hf_folder):
    source = hf_folder("qwen2")
    out, report = converted(source, set={"tie_word_embeddings": True})
    assert "Both are kept" in report.warnings[0]
    assert torch.equal(first_output(loaded(out)), first_output(loaded(source)))


def test_both_spellings_of_rope_mean_the_same(hf_folder):
    source = hf_folder("llama3")
    as_version_5 = reloom.open(source).architecture
    with editing_json(source / "config.json") as config:
        del config["rope_parameters"]
        config |= {"rope_scaling": LLAMA3, "rope_theta": 5000, "is_llama_config": True}
    assert reloom.open(source).architecture == as_version_5
    assert config_of(converted(source)[0])["is_llama_config"] is True


def test_a_tensor_that_no_rule_knows_is_refused_until_dropped(hf_folder):
    source = hf_folder("qwen2")
    with editing_tensors(source) as tensors:
        tensors["mtp.fc.weight"] = torch.ones(2, 3)
    refused(source, r"No rule places .*mtp\.fc\.weight")
    refused(source, "matches no tensor", drop=["mtp.*", "mpt.*"])
    assert converted(source, drop=["mtp.*"])[1].dropped == {"mtp.fc.weight": "--drop mtp.*"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"num_key_value_heads": 4},
            r"k_proj\.weight has the shape \[12, 24\], but the settings imply \[24, 24\]",
        ),
        ({"num_hidden_layers": 5, "layer_types": None}, r"lacks .*layers\.4"),
        ({"hidden_size": "wide"}, "hidden_size must be a whole number"),
        ({"hiden_size": 24}, "no such key"),
    ],
)
def test_settings_that_contradict_the_tensors_are_refused(settings, cause, hf_folder):
    refused(hf_folder("qwen2"), cause, set=settings)


def test_a_missing_config_can_be_given(hf_folder, tmp_path):
    source = hf_folder("qwen2")
    (source / "config.json").rename(tmp_path / "elsewhere.json")
    refused(source, "--config")
    assert config_of(converted(source, config=tmp_path / "elsewhere.json")[0])["rope_theta"] == 5000


def test_a_family_without_a_table_passes_under_its_own_names(tmp_path):
    config = transformers.OPTConfig(
        vocab_size=101, hidden_size=24, ffn_dim=40, num_hidden_layers=2, num_attention_heads=4
    )
    transformers.OPTForCausalLM(config).save_pretrained(source := tmp_path / "in")
    refused(source, "no table for the model type opt", to="megatron")
    out, _ = converted(source, max_shard_size="20kB")
    assert torch.equal(first_output(loaded(out)), first_output(loaded(source)))


def test_tokenizer_files_travel_through_other_layouts(tmp_path):
    source = saved(tmp_path / "in", "qwen2")
    for name in ("tokenizer.json", "merges.txt", "chat_template.jinja", "notes.txt"):
        (source / name).write_text(f"é {name}")
    reloom.convert(source, tmp_path / "run", "megatron")
    out, _ = converted(tmp_path / "run")
    assert {file.name for file in source.iterdir()} - {file.name for file in out.iterdir()} == {"notes.txt"}
    assert (out / "merges.txt").read_text() == "é merges.txt"


@pytest.mark.hub
def test_a_real_model_comes_back_bit_for_bit(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reloom.convert(name, tmp_path / "a", "megatron")
    reloom.convert(tmp_path / "a", tmp_path / "b", "megatron-legacy", tp=3, pp=2)
    reloom.convert(tmp_path / "b", tmp_path / "c")
    assert_same_tensors(tensors_in(tmp_path / "c"), tensors_in(Path(locate(name).path)))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "c").chat_template


@pytest.mark.parametrize("class_name", ["BertForMaskedLM", "RobertaPreLayerNormForMaskedLM"])
def test_an_untied_masked_lm_keeps_the_bias_that_it_computes_with(class_name, tmp_path):
    source = saved(tmp_path / "source", "bert", class_name, tie_word_embeddings=False)
    out, report = converted(source)
    assert torch.equal(first_output(loaded(out)), first_output(loaded(source)))
    assert [reason.split(":")[0] for reason in report.dropped.values()] == ["unused"]


@pytest.mark.parametrize("recipe", ["llama-tied", "gpt2", "bert", "t5"])
def test_a_model_held_by_a_training_module(recipe, hf_folder, tmp_path):
    source, file = hf_folder(recipe), tmp_path / "run" / "last.ckpt"
    file.parent.mkdir()
    state = {f"model.{name}": tensor for name, tensor in build(recipe).state_dict().items()}
    torch.save({"state_dict": state | {"criterion.weight": torch.ones(2)}}, file)
    refused(file, "No rule places", config=source)
    out, _ = converted(file, config=source, drop="criterion.weight")
    assert torch.equal(first_output(loaded(out)), first_output(build(recipe)))
