"""What of a tokenizer goes into the keys, and what is a difference."""

import shutil

import pytest
import transformers

import reloom
from reloom.containers.gguf import read_gguf
from reloom.storage.location import Location
from tests.gguf import vocabularies
from tests.gguf.cases import with_tokenizer
from tests.gguf.vocabularies import TEMPLATE, edit_json, texts


@pytest.fixture(scope="module")
def _saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    tokenizer = vocabularies.byte_level(vocabularies.split_by(vocabularies.QWEN2), adds_start=True)
    with_tokenizer(folder, tokenizer, num_hidden_layers=1)
    return folder


@pytest.fixture
def source(_saved, tmp_path):
    return shutil.copytree(_saved, tmp_path / "in")


def keys_of(source):
    reloom.convert(source, source.with_name("out"), "gguf")
    return read_gguf(Location.of(source.with_name("out") / "model.gguf")).keys


def test_a_tokenizer_travels_in_the_one_file_and_comes_back(source, tmp_path):
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (source / "LICENSE").write_text("terms")
    edit_json(
        source / "generation_config.json", lambda config: config.update(temperature=0.6, do_sample=True)
    )
    keys = keys_of(source)
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [
        "LICENSE",
        "model.gguf",
        "reloom.json",
    ]
    assert (keys["tokenizer.ggml.pre"], len(keys["tokenizer.ggml.tokens"])) == ("qwen2", 1000)
    assert keys["general.sampling.temp"] == 0.6
    reloom.convert(tmp_path / "out", tmp_path / "back")
    back, original = (
        transformers.AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "back", source)
    )
    samples = texts(30, added=["<tool>", "<|turn|>"])
    assert back(samples).input_ids == original(samples).input_ids
    assert back.chat_template == {"default": TEMPLATE, "tool_use": "tools"}
    assert reloom.open(tmp_path / "back").config["eos_token_id"] == [1, 2]


@pytest.mark.parametrize(
    ("steps", "name"),
    [
        ([{"type": "ByteLevel"}], "gpt-2"),
        ([{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}], "smollm"),
    ],
)
def test_the_name_of_the_splitting_follows_its_definition(steps, name, source):
    edit_json(source / "tokenizer.json", lambda own: own["pre_tokenizer"].update(pretokenizers=steps))
    assert keys_of(source)["tokenizer.ggml.pre"] == name


def _unmerged_word(own):
    own["model"].update(ignore_merges=True, merges=own["model"]["merges"][:-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda own: own["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": "a+"}),
            "no pre-tokenizer",
        ),
        (
            lambda own: own["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True),
            "no pre-tokenizer",
        ),
        (lambda own: own.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (lambda own: own["added_tokens"][2].update(lstrip=True), "strip spaces"),
        (lambda own: own["model"].update(end_of_word_suffix="</w>"), "no tokenizer like"),
        (_unmerged_word, "ignore_merges"),
    ],
)
def test_what_llama_cpp_cannot_express_is_a_difference(change, message, source):
    edit_json(source / "tokenizer.json", change)
    with pytest.raises(reloom.ReloomError, match=message) as refusal:
        keys_of(source)
    assert refusal.value.accept == ["gguf-tokenizer"]


def test_a_fourth_end_token_is_a_difference(source):
    edit_json(source / "generation_config.json", lambda config: config.update(eos_token_id=[1, 2, 5, 6]))
    with pytest.raises(reloom.ReloomError, match="would not stop at 6"):
        keys_of(source)


def test_merges_that_sentence_piece_would_not_keep_to_are_a_difference(source):
    vocabularies.as_fine_tune(vocabularies.sentence_piece()).save_pretrained(source)
    edit_json(source / "tokenizer.json", lambda own: own["model"]["merges"].pop())
    with pytest.raises(reloom.ReloomError, match="has no merge"):
        keys_of(source)


def test_spaces_after_special_tokens_are_a_difference_only_for_a_chat(source):
    vocabularies.as_fine_tune(vocabularies.sentence_piece()).save_pretrained(source)
    marks = {
        "type": "Metaspace",
        "replacement": vocabularies.SPACE,
        "prepend_scheme": "first",
        "split": False,
    }
    edit_json(source / "tokenizer.json", lambda own: own.update(normalizer=None, pre_tokenizer=marks))
    with pytest.raises(reloom.ReloomError, match=r"gguf-tokenizer: llama\.cpp puts a space"):
        keys_of(source)
    (source / "chat_template.jinja").unlink()
    assert keys_of(source)["tokenizer.ggml.add_space_prefix"]
