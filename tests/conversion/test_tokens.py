"""The config, the generation config, the tokenizer and the templates agree, as transformers reads them."""

import json
import random

import pytest
import tokenizers
import transformers

import reloom
from tests.files import config_of, editing_json
from tests.models import build
from tests.peft_adapters.test_merging import adapted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")


def tokenizer_of(size=101, template="base"):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{n}": n for n in range(size)}, "t0"))
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="t1 $A", special_tokens=[("t1", 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="t1", eos_token="t2", chat_template=template
    )


def base_in(folder, recipe="llama"):
    model = build(recipe)
    model.generation_config.eos_token_id = [2, 5]
    model.save_pretrained(folder)
    tokenizer_of().save_pretrained(folder)
    return model


def stops_at(folder):
    generates = (
        transformers.AutoModelForImageTextToText
        if "vision_config" in config_of(folder)
        else transformers.AutoModelForCausalLM
    )
    ends = generates.from_pretrained(folder).generation_config.eos_token_id
    return ends if isinstance(ends, list) else [ends]


@pytest.mark.parametrize("seed", range(10))
def test_a_fine_tunes_tokens_reach_every_file(seed, tmp_path):
    chance, base, out = random.Random(seed), tmp_path / "base", tmp_path / "out"
    model, tokenizer = (
        base_in(base, chance.choice(["llama", "llama-tied", "gemma3"])),
        tokenizer_of(template="tuned"),
    )
    if chance.random() < 0.4:
        (base / "generation_config.json").unlink()
    (base / "chat_template.json").write_text('{"chat_template": "base"}')
    if grows := seed % 2:
        model.resize_token_embeddings(102, mean_resizing=False)
    tokenizer.add_special_tokens({"eos_token": "<end>" if grows else f"t{chance.randrange(6, 90)}"})
    adapted(tmp_path, model, embeddings=bool(grows))
    tokenizer.save_pretrained(tmp_path / "adapter", save_jinja_files=chance.random() < 0.5)
    reloom.convert(tmp_path / "adapter", out, base=base, check=True, dtype="fp32")
    found = transformers.AutoTokenizer.from_pretrained(out)
    assert found.eos_token_id == tokenizer.eos_token_id and found.eos_token_id in stops_at(out)
    assert (
        found.chat_template
        == json.loads((out / "chat_template.json").read_text())["chat_template"]
        == "tuned"
    )
    assert (out / "tokenizer.json").read_bytes() == (tmp_path / "adapter/tokenizer.json").read_bytes()
    reloom.convert(
        tmp_path / "adapter", tmp_path / "set", base=base, set={"eos_token_id": len(tokenizer) - 1}
    )
    assert stops_at(tmp_path / "set") == [len(tokenizer) - 1]


@pytest.mark.parametrize("recipe", ["llama", "gemma3"])
@pytest.mark.parametrize("ends", [7, [7, 9], [9, 2]])
def test_set_reaches_every_file(recipe, ends, tmp_path):
    base_in(source := tmp_path / "in", recipe)
    reloom.convert(source, out := tmp_path / "out", set={"eos_token_id": ends, "bos_token_id": 4}, check=True)
    found, wanted = (
        transformers.AutoTokenizer.from_pretrained(out),
        ends if isinstance(ends, list) else [ends],
    )
    assert stops_at(out) == wanted and found.eos_token_id == (2 if 2 in wanted else 7)
    assert found.bos_token_id == found("t8").input_ids[0] == 4
    assert transformers.AutoConfig.from_pretrained(out).get_text_config().eos_token_id == ends


def test_files_that_need_no_change_keep_their_bytes(tmp_path):
    model = base_in(base := tmp_path / "base")
    (base / "chat_template.json").write_text('{"chat_template":   "the processor has its own"}')
    with editing_json(base / "generation_config.json") as generation:
        generation["eos_token_id"] = 5  # Published models disagree so, and remain what they are.
    adapted(tmp_path, model)
    tokenizer_of().save_pretrained(tmp_path / "adapter")
    for source, options in [(base, {"set": {"bos_token_id": 1}}), (tmp_path / "adapter", {"base": base})]:
        reloom.convert(source, tmp_path / "out", overwrite=True, **options)
        for name in (
            "generation_config.json",
            "chat_template.json",
            "tokenizer_config.json",
            "tokenizer.json",
        ):
            assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()


def test_a_new_token_without_a_row_is_a_difference(tmp_path):
    adapted(tmp_path, base_in(tmp_path / "base"))
    tokenizer_of(size=103).save_pretrained(tmp_path / "adapter")
    with pytest.raises(reloom.ReloomError, match="gained the token 102") as refusal:
        reloom.convert(tmp_path / "adapter", tmp_path / "out", base=tmp_path / "base")
    assert refusal.value.accept == ["tokens"]
