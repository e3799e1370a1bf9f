"""llama.cpp splits texts, and stops, as the real tokenizer does. So does the tokenizer that is read back."""

import shutil

import gguf
import pytest
import sentencepiece
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, pre_tokenizers

import reloom
from reloom.layouts.gguf.tokenizer.splitting import SPLITTINGS
from tests.frameworks.llama_cpp.judge import ask
from tests.gguf import vocabularies
from tests.gguf.cases import with_tokenizer
from tests.gguf.vocabularies import byte_level, edit_json, split_by, texts


def misses(found, wanted, samples):
    return [text for text, one, other in zip(samples, found, wanted, strict=True) if one != other]


def assert_same_tokens(folder, encode, samples):
    reloom.convert(folder / "in", folder / "out", "gguf")
    wanted = list(map(encode, samples))
    assert misses(ask("tokens", folder / "out/model.gguf", texts=samples), wanted, samples) == []
    reloom.convert(folder / "out", folder / "back")
    back = Tokenizer.from_file(str(folder / "back/tokenizer.json"))
    assert misses([back.encode(text).ids for text in samples], wanted, samples) == []


@pytest.mark.parametrize("splitting", SPLITTINGS, ids=lambda each: each.names.split()[0])
def test_a_private_byte_level_vocabulary(splitting, tmp_path):
    tokenizer = byte_level(split_by(*splitting.patterns), len(splitting.names) % 2, splitting.ignores_merges)
    with_tokenizer(tmp_path / "in", tokenizer)
    assert_same_tokens(tmp_path, tokenizer.encode, texts(added=["<tool>", "<|turn|>"]))


def test_another_splitting_would_show(tmp_path):
    with_tokenizer(tmp_path / "in", byte_level(split_by(vocabularies.QWEN2)))
    reloom.convert(tmp_path / "in", tmp_path / "out", "gguf")
    other = byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False))
    assert (
        len(
            misses(
                ask("tokens", tmp_path / "out/model.gguf", texts=texts()), map(other.encode, texts()), texts()
            )
        )
        > 20
    )


@pytest.mark.parametrize("has_prefix", [True, False])
def test_a_sentence_piece_model(has_prefix, tmp_path):
    with_tokenizer(tmp_path / "in")
    model = vocabularies.sentence_piece(add_dummy_prefix=has_prefix)
    (tmp_path / "in/tokenizer.model").write_bytes(model)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert_same_tokens(tmp_path, lambda text: [1, *pieces.encode(text)], texts())


@pytest.mark.parametrize(
    ("case", "has_prefix"), [("llama-tied", True), ("gemma3_text", False), ("gemma4_text", False)]
)
def test_a_fine_tune_that_has_only_tokenizer_json(case, has_prefix, tmp_path):
    lines = {"user_defined_symbols": ["\n"]} if case == "gemma4_text" else {}  # No token spans two lines.
    tokenizer = vocabularies.as_fine_tune(
        vocabularies.sentence_piece(add_dummy_prefix=has_prefix, **lines), has_prefix
    )
    with_tokenizer(tmp_path / "in", tokenizer, case, vocab_size_per_layer_input=1000)
    assert_same_tokens(tmp_path, tokenizer.encode, texts(added=["<|user|>", "</s>"]))
    kind = gguf.GGUFReader(tmp_path / "out/model.gguf").get_field("tokenizer.ggml.model").contents()
    assert kind == ("gemma4" if lines else "llama")


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"),
        ("openai-community/gpt2", "vocab.json merges.txt"),
        ("google-bert/bert-base-uncased", "tokenizer.json"),
        ("google-bert/bert-base-uncased", "vocab.txt"),
        ("google-t5/t5-small", "tokenizer.json"),
        ("google-t5/t5-small", "spiece.model"),
    ],
)
def test_a_published_tokenizer(name, files, tmp_path):
    files = [*files.split(), "tokenizer_config.json"]
    folder = snapshot_download(name, allow_patterns=[*files, "tokenizer.json"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    with_tokenizer(tmp_path / "in", rows=tokenizer.get_vocab_size() + 3)
    for file in files:
        shutil.copy(f"{folder}/{file}", tmp_path / "in")
    # llama.cpp's WordPiece keeps only the first letter of a Korean syllable.
    samples = [text.replace("한국어", "ko") if "bert" in name else text for text in texts()]
    assert_same_tokens(tmp_path, lambda text: tokenizer.encode(text).ids, samples)


def test_every_end_token_stops_it(tmp_path):
    with_tokenizer(tmp_path / "in", byte_level(split_by(vocabularies.LLAMA3)), eos_token_id=1)
    edit_json(tmp_path / "in/generation_config.json", lambda config: config.update(eos_token_id=[2, 900]))
    reloom.convert(tmp_path / "in", tmp_path / "out", "gguf")
    assert ask("end_tokens", tmp_path / "out/model.gguf") == [1, 2, 900]
