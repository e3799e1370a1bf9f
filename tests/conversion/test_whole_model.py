"""A model is more than its tensors: its files travel, are compared, and are accounted for."""

import json
import shutil

import pytest
import torch
import transformers

import reloom
from reloom.compare.inspection import inspect
from reloom.model.tokens import NO_TOKENIZER, lacks_tokenizer
from tests.files import editing_json, editing_tensors, run_main

TRAVELLING = {
    "tokenizer.json": "{}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "LICENSE": "terms",
    "NOTICE.txt": "credits",
    "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "../outside"}]',
    "1_Pooling/config.json": "{}",
    "2_Dense/model.safetensors": "weights",
    "modeling_own.py": "from .helpers import rotate",
    "helpers.py": """VOCAB_FILES_NAMES = {"vocab_file": "ours.ranks"}""",
    "ours.ranks": "",
    "processor_config.json": '{"auto_map": {"AutoProcessor": "modeling_own.Ours"}}',
    "qformer_tokenizer/vocab.txt": "a",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_each_file_travels_or_is_listed(hf_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("reloom.layouts.hf.writing.lacks_tokenizer", lacks_tokenizer)
    source = hf_folder("llama-tied")
    assert NO_TOKENIZER in reloom.convert(source, tmp_path / "out", dry_run=True).warnings
    write(
        source, TRAVELLING | dict.fromkeys(["README.md", "optimizer.pt", "onnx/model.onnx", "train.py"], "")
    )
    there = reloom.convert(source, tmp_path / "there", "megatron", check=True)
    back = reloom.convert(tmp_path / "there", tmp_path / "back")
    assert {name: (tmp_path / "back" / name).read_text() for name in TRAVELLING} == TRAVELLING
    assert there.left_behind.keys() == {"README.md", "optimizer.pt", "onnx/", "train.py"}
    assert there.left_behind["optimizer.pt"] == "training state" and NO_TOKENIZER not in back.warnings
    assert back.left_behind == {}


@pytest.mark.parametrize(
    ("files", "highest"),
    [
        ({}, 2),
        ({"tokenizer.json": '{"model": {"vocab": {"a": 0, "b": 40}}, "added_tokens": [{"id": 7}]}'}, 40),
        ({"tokenizer.json": '{"model": {"vocab": [["a", 0]]}, "added_tokens": [{"id": 70}]}'}, 70),
        ({"tokenizer_config.json": '{"added_tokens_decoder": {"55": {}}}', "vocab.json": "not JSON"}, 55),
        ({"vocab.txt": "a\r\nb\r\nc\r\nd\r\ne\r\n", "added_tokens.json": '{"x": 3}'}, 4),
        ({"generation_config.json": '{"eos_token_id": [2, 90], "pad_token_id": null, "top_k": 99}'}, 90),
    ],
)
def test_the_highest_token_id(files, highest, hf_folder):
    source = hf_folder("llama-tied")
    write(source, {"generation_config.json": '{"eos_token_id": 2}'} | files)
    assert reloom.open(source).tokens.highest_id() == highest


def test_the_stored_report_holds_no_local_path(hf_folder, tmp_path):
    source = hf_folder("llama-tied").rename(tmp_path / "my model")
    shutil.copy(source / "model.safetensors", source / "model.safetensors.index.json")  # for a warning
    with editing_json(source / "config.json") as config:
        config["_name_or_path"] = str(tmp_path / "base")
    report = reloom.convert(source, tmp_path / "out")
    assert report.source == str(source) and str(source) in report.warnings[0]
    assert str(tmp_path.parent) not in (tmp_path / "out/reloom.json").read_text()


def test_diff_reports_how_text_is_treated(hf_folder, tmp_path):
    a = hf_folder("llama-tied")
    write(
        a,
        {"tokenizer.json": '{"model": 1}', "tokenizer_config.json": '{"eos_token": "a"}', "vocab.json": "{}"},
    )
    b = shutil.copytree(a, tmp_path / "b")
    write(
        b,
        {
            "tokenizer.json": '{"model": 2}',
            "tokenizer_config.json": '{"eos_token": "b"}',
            "vocab.json": "{ }",
        },
    )
    write(b, {"chat_template.jinja": "new"})
    assert {file.name: file.detail for file in reloom.diff(a, b).files} == {
        "chat_template.jinja": "only in B",
        "tokenizer.json": "another tokenizer",
        "tokenizer_config.json": "differs in eos_token (end token)",
    }
    status, printed, _ = run_main("diff", a, b)
    assert status == 0 and "may still treat text differently" in printed


@pytest.mark.parametrize("kind", ["BertForTokenClassification", "BertForSequenceClassification"])
def test_only_a_pooler_that_is_never_called_may_be_lacking(kind, tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
    getattr(transformers, kind)(transformers.BertConfig(vocab_size=20, **sizes)).save_pretrained(
        tmp_path / "a"
    )
    with editing_tensors(tmp_path / "a") as tensors:
        tensors |= {"bert.pooler.dense.weight": torch.ones(8, 8), "bert.pooler.dense.bias": torch.ones(8)}
    with editing_tensors(shutil.copytree(tmp_path / "a", tmp_path / "b")) as tensors:
        del tensors["bert.pooler.dense.weight"], tensors["bert.pooler.dense.bias"]
    for pair in ("ab", "ba"):
        assert reloom.diff(*(tmp_path / side for side in pair)).equal == ("Token" in kind)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_values_that_are_not_finite(dtype, hf_folder, tmp_path):
    source = hf_folder("llama-tied")
    sound = shutil.copytree(source, tmp_path / "sound")
    with editing_tensors(source) as tensors:
        tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items()}
        tensors["model.norm.weight"][:2] = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min])
        tensors["model.layers.0.mlp.up_proj.weight"][3, 4] = torch.nan
        tensors["model.layers.1.mlp.up_proj.weight"][0, :2] = -torch.inf
        tensors["model.layers.1.mlp.down_proj.weight"].zero_()
    values = inspect(source, {}, values=True)["values"]
    assert list(values["not_finite"].values()) == [{"nan": 1, "infinite": 0}, {"nan": 0, "infinite": 2}]
    assert values["all_zero"] == ["layers.1.mlp.down.weight"] and not values["sound"]
    assert "1 NaN" in run_main("inspect", source, "--values")[1]
    status, printed, warned = run_main("convert", source, tmp_path / "out", "--check")
    assert status == 0 and "--check passed" in printed
    assert (
        "NaN or infinite values, as in the source: layers.0.mlp.up.weight, layers.1.mlp.up.weight." in warned
    )
    [row] = [
        line for line in run_main("diff", sound, source, "--all")[1].splitlines() if "layers.0.mlp.up" in line
    ]
    assert row.count("not finite") == 2


def _add_tensor(folder):
    with editing_tensors(folder) as tensors:
        tensors["stranger.weight"] = torch.ones(3, 3)


def _leave_one_shard(folder):
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")


@pytest.mark.parametrize(
    ("change", "obstacle"),
    [
        (_add_tensor, "stranger.weight"),
        (lambda folder: (folder / "config.json").unlink(), "--config"),
        (_leave_one_shard, "only one shard"),
    ],
)
def test_inspect_shows_what_is_there_and_then_what_is_in_the_way(change, obstacle, hf_folder):
    change(folder := hf_folder("llama-tied"))
    status, printed, _ = run_main("inspect", folder, "--tensors", "--values")
    shown, _, in_the_way = printed.partition("In the way of converting it")
    assert status == 0 and "model.norm.weight" in shown and obstacle in in_the_way
    assert obstacle in json.loads(run_main("inspect", folder, "--json")[1])["refusal"]["message"]


@pytest.mark.hub
def test_a_fine_tune_with_added_tokens_and_two_chat_templates(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer.add_tokens(["<call>", "</call>"], special_tokens=True)
    tokenizer.chat_template = {
        "default": tokenizer.chat_template,
        "tools": "<call>{{ messages[0].content }}</call>",
    }
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "tuned")
    reloom.convert(tmp_path / "tuned", tmp_path / "run", "megatron-legacy", tp=3)
    reloom.convert(tmp_path / "run", tmp_path / "back")

    @torch.no_grad()
    def behaviour(folder, template):
        chat = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
        inputs = chat([{"role": "user", "content": "Hello"}], chat_template=template, return_tensors="pt")
        return inputs["input_ids"], transformers.AutoModelForCausalLM.from_pretrained(folder)(**inputs).logits

    for template in ("default", "tools"):
        before, after = behaviour(tmp_path / "tuned", template), behaviour(tmp_path / "back", template)
        assert all(map(torch.equal, before, after))
    assert (
        after[0].max() == len(tokenizer) - 1 and not reloom.diff(tmp_path / "tuned", tmp_path / "back").files
    )


@pytest.mark.hub
def test_a_sentence_transformer_embeds_the_same(tmp_path):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    reloom.convert(name, tmp_path / "there", "paddle")
    reloom.convert(tmp_path / "there", tmp_path / "back")
    texts = ["A short one.", "A long one. " * 100]
    before, after = (
        SentenceTransformer(str(m)).encode(texts, convert_to_tensor=True) for m in (name, tmp_path / "back")
    )
    assert torch.equal(before, after) and after.norm(dim=1).tolist() == pytest.approx([1, 1])
    assert json.loads((tmp_path / "there/reloom.json").read_text())["source"] == name


def test_a_swap_is_no_interleave_and_a_setting_is_no_tensor(hf_folder, tmp_path):
    a = hf_folder("llama-tied")
    keys, values = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "kv")
    with editing_tensors(b := shutil.copytree(a, tmp_path / "b")) as tensors:
        tensors[keys], tensors[values] = tensors[values], tensors[keys]
    assert [tensor.cause.kind for tensor in reloom.diff(a, b).tensors] == ["Q/K/V swapped"] * 2
    status, printed, _ = run_main("verify", a, a, "--set", "b:rms_norm_eps=0.5", "--tokens", 4)
    assert status == 1 and "The settings differ (" in printed and "tensors that differ" not in printed
