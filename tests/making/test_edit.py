"""Each edit against the same change to the model in transformers."""

import copy
import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers

import reloom
from reloom.opening.checkpoints import Opening
from reloom.tensor.dtypes import BFLOAT16
from reloom.tensor.gathered import Choice
from reloom.tensor.stored import from_array
from tests.files import GOLDEN, editing_json, tensors_in
from tests.making.conftest import TEXT, report_in, run, trained_tokenizer
from tests.models import BRIDGE_RECIPES, IMAGE_END, first_output, loaded, token_ids

EMBEDDING = "model.embed_tokens.weight"


@torch.no_grad()
def logits(model):
    return model(token_ids(IMAGE_END), use_cache=False).logits


def assert_same_logits(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-5, rtol=0)


def with_layers(model, picked):
    """Each layer keeps the mask and the rotation of its former place."""
    config, holder = model.config, next(each for each in model.modules() if hasattr(each, "layers"))
    holder.layers = torch.nn.ModuleList(copy.deepcopy(holder.layers[n]) for n in picked)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[n] for n in picked]
    config.num_hidden_layers = len(picked)
    return model


@pytest.mark.parametrize(
    ("recipe", "picked"),
    [
        ("llama", [11, 0, 2, 2, 5, 6, 7, 8, 9, 10, 1, 1, 3]),
        ("llama-tied", [3]),
        ("qwen2-window", [1, 0, 0, 3]),
        ("qwen3_moe", [1, 1, 3, 0, 1]),
        ("qwen3_moe", [1]),
        ("deepseek_v3", [0, 0, 3, 2]),
        ("qwen3_next", [3, 0, 1, 3, 2]),
        ("nemotron_h", [2, 0, 1, 1, 3]),
        ("gemma3_text", [2, 3, 0]),
        ("gpt_oss", [1, 1, 0]),
        ("smollm3", [2, 0, 2]),
        ("beam", [0, 1]),
    ],
)
def test_layers_and_their_settings(hf_folder, tmp_path, recipe, picked):
    source = hf_folder(recipe)
    reloom.edit(source, tmp_path / "out", layers=picked, check=True)
    got = logits(loaded(tmp_path / "out"))
    assert_same_logits(got, logits(with_layers(loaded(source), picked)))
    assert not torch.allclose(got, logits(loaded(source)), atol=1e-2)


def test_a_layers_own_inputs_follow_it(tmp_path):
    from tests.models import saved

    source = saved(tmp_path / "in", "gemma4_text", num_kv_shared_layers=0, use_double_wide_mlp=False)
    reloom.edit(source, tmp_path / "there", layers="1,0,2,4-3,5")
    reloom.edit(tmp_path / "there", tmp_path / "back", layers="1,0,2,4-3,5")
    assert reloom.diff(source, tmp_path / "back").equal
    before, after = (
        tensors_in(f)["model.embed_tokens_per_layer.weight"] for f in (source, tmp_path / "there")
    )
    assert torch.equal(after[:, :5], before[:, 5:10])
    loaded(tmp_path / "there")


@pytest.mark.parametrize(
    ("recipe", "flags", "cause"),
    [
        ("llama-tied", "--layers 2-4", "layers are 0 to 3"),
        ("llama-tied", "--layers 1,-2", "not a list"),
        ("llama-tied", "--layers 0-999999999", "limit"),
        ("llama-tied", "", "Name an edit"),
        ("llama-tied", "--experts 4", "together"),
        ("llama-tied", "--experts 2 --experts-per-token 3", "from 1 to 2"),
        ("llama-tied", "--vocab-size 0", "whole number"),
        ("llama-bias", "--experts 4 --experts-per-token 2", "mlp_bias"),
        ("mixtral", "--experts 4 --experts-per-token 2", "has experts"),
        ("deepseek_v3", "--layers 3,0", "cannot express"),
        ("beam", "--layers 0,1,3", "by its depth"),
        ("qwen4_exp_text", "--layers 2,3", "ngram_table"),
        ("glm_moe_dsa", "--layers 1,2", "index from an earlier"),
        ("qwen3_vl", "--vocab-size 50", "image_token_id"),
    ],
)
def test_refusals(hf_folder, tmp_path, recipe, flags, cause):
    done = run("edit", hf_folder(recipe), tmp_path / "out", *flags.split())
    assert done.returncode == 2 and cause in done.stderr, done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "recipe", ["llama-tied", "qwen3_moe", "qwen3_next", "gemma4_text", "deepseek_v4", "gpt2", "bert"]
)
def test_a_larger_vocabulary_and_an_untied_head_keep_the_logits(hf_folder, tmp_path, recipe):
    source = hf_folder(recipe)
    if recipe == "gemma4_text":
        from tests.models import saved

        saved(source, recipe, vocab_size_per_layer_input=101)
    reloom.edit(source, tmp_path / "out", vocab_size=128, untie=True, check=True)
    model = loaded(tmp_path / "out")
    assert_same_logits(first_output(model)[..., :101], first_output(loaded(source)))
    words, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    assert words is not head and words.shape[0] == 128
    torch.testing.assert_close(head[101:], head[:101].mean(0).expand(27, -1))


def test_a_head_that_ends_before_its_vocabulary_is_not_resized(hf_folder, tmp_path):
    with pytest.raises(reloom.ReloomError, match="logits only for its first"):
        reloom.edit(hf_folder("inkling2"), tmp_path / "out", vocab_size=128)


@pytest.mark.parametrize(
    "recipe", [name for name, (_, own) in BRIDGE_RECIPES.items() if "vision_config" in own]
)
def test_text_only(hf_folder, tmp_path, recipe):
    source = hf_folder(recipe)
    (source / "preprocessor_config.json").write_text("{}")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    if recipe in ("minimax_m3_vl", "muse_spark", "glm5_next", "inkling2"):
        with pytest.raises(reloom.ReloomError, match="no table for the language model"):
            reloom.edit(source, tmp_path / "out", text_only=True)
        return
    report = reloom.edit(source, tmp_path / "out", text_only=True, check=True)
    if (
        recipe == "kimi_k25"
    ):  # Its language model is a Kimi K2, which transformers runs only as a DeepSeek-V3.
        config = (tmp_path / "out/config.json").read_text()
        (tmp_path / "out/config.json").write_text(config.replace('"kimi_k2"', '"deepseek_v3"'))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(model) is type(loaded(tmp_path / "out")) and not hasattr(model.config, "vision_config")
    assert_same_logits(logits(loaded(tmp_path / "out")), logits(loaded(source)))
    assert "preprocessor_config.json" not in report.files and set(report.dropped.values()) == {"--text-only"}
    assert (tmp_path / "out/chat_template.jinja").read_text() == "{{ messages }}"


@pytest.mark.parametrize(
    ("recipe", "becomes"),
    [
        ("llama3", "mixtral"),
        ("llama-tied", "mixtral"),
        ("mistral", "mixtral"),
        ("qwen2", "qwen2_moe"),
        ("qwen3", "qwen3_moe"),
        ("qwen3_5_text", "qwen3_5_moe_text"),
        ("qwen3_vl", "qwen3_vl_moe"),
        ("qwen3_5", "qwen3_5_moe"),
        ("nemotron_h", "nemotron_h"),
        ("ernie4_5", "ernie4_5_moe"),
    ],
)
def test_an_upcycled_model_computes_the_same(hf_folder, tmp_path, recipe, becomes):
    source = hf_folder(recipe)
    reloom.edit(source, tmp_path / "out", experts=11, experts_per_token=3, check=True)
    model = loaded(tmp_path / "out")
    assert model.config.model_type == becomes
    assert_same_logits(first_output(model), first_output(loaded(source)))
    routers = [t.read() for role, t in reloom.open(tmp_path / "out").weights.items() if ".router." in role]
    assert all(0.015 < router.std() < 0.025 for router in routers) and len(
        {r.tobytes() for r in routers}
    ) == len(routers)


def test_edits_compose_into_any_layout(hf_folder, tmp_path):
    source, flags = hf_folder("qwen3_vl"), "--text-only --layers 0-3,3 --vocab-size 110 --untie --experts 4"
    flags += " --experts-per-token 2 --to megatron --tp 2 --ep 2 --check"
    assert run("edit", source, tmp_path / "run", *flags.split()).returncode == 0
    reloom.convert(tmp_path / "run", tmp_path / "out")
    reloom.edit(source, tmp_path / "text", text_only=True)
    wanted = logits(with_layers(loaded(tmp_path / "text"), [0, 1, 2, 3, 3]))
    assert_same_logits(logits(loaded(tmp_path / "out"))[..., :101], wanted)
    assert report_in(tmp_path / "run")["steps"][0]["layers"] == [0, 1, 2, 3, 3]


@pytest.mark.parametrize("old_kind", ["bytes", "characters", "pieces"])
@pytest.mark.parametrize("new_kind", ["bytes", "characters"])
def test_rows_follow_their_tokens(hf_folder, tmp_path, old_kind, new_kind):
    source = hf_folder("llama")
    old = trained_tokenizer(source, 45, old_kind)
    with editing_json(source / "generation_config.json") as config:
        config["eos_token_id"], config["suppress_tokens"] = [2, 100], [1]
    specials, added = ("</s>", "<s>", "<extra>", "<pad>"), ["the cloth"]
    new = trained_tokenizer(tmp_path / "new", 70, new_kind, specials, TEXT + "weaves " * 9, added)
    reloom.edit(source, tmp_path / "out", tokenizer=tmp_path / "new", check=True)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == new.get_vocab()
    model = loaded(tmp_path / "out")
    assert (model.config.vocab_size, model.config.eos_token_id, model.config.pad_token_id) == (len(new), 0, 3)
    assert (model.generation_config.eos_token_id, model.generation_config.suppress_tokens) == ([0], [1])
    for name in (EMBEDDING, "lm_head.weight"):
        before, after = tensors_in(source)[name], tensors_in(tmp_path / "out")[name]
        assert torch.equal(after[[3, 1, 0]], before[:3])
        for text in (" the", " weaves", "the cloth"):
            rows = after[new.encode(text, add_special_tokens=False)[-1]]
            torch.testing.assert_close(rows, before[old.encode(text, add_special_tokens=False)].mean(0))


def test_no_token_moves_where_ngram_tables_hash_its_id(hf_folder, tmp_path):
    trained_tokenizer(source := hf_folder("qwen4_exp_text"), 45)
    trained_tokenizer(tmp_path / "new", 45, specials=("</s>", "<s>", "<pad>"))
    with pytest.raises(reloom.ReloomError, match="n-gram tables"):
        reloom.edit(source, tmp_path / "out", tokenizer=tmp_path / "new")


def test_added_tokens_take_the_place_of_padding(hf_folder, tmp_path):
    source = hf_folder("llama-tied")
    old = trained_tokenizer(source, 45)
    trained_tokenizer(tmp_path / "new", 45, added=["loom cloth"])
    reloom.edit(source, tmp_path / "out", tokenizer=tmp_path / "new/tokenizer.json")
    before, after = tensors_in(source)[EMBEDDING], tensors_in(tmp_path / "out")[EMBEDDING]
    assert (after != before).any(1).nonzero().flatten().tolist() == [45]
    torch.testing.assert_close(after[45], before[old.encode("loom cloth")].mean(0))
    (tmp_path / "new/tokenizer_config.json").write_text('{"eos_token": "</s>",}')
    with pytest.raises(reloom.ReloomError, match="not valid JSON"):
        reloom.edit(source, tmp_path / "no", tokenizer=tmp_path / "new")
    grown = shutil.copytree(source, tmp_path / "grown")
    trained_tokenizer(grown, 45, added=[*(f"<{n}>" for n in range(56)), "loom cloth"])
    reloom.edit(grown, tmp_path / "in-place", vocab_size=102)
    assert torch.equal(tensors_in(tmp_path / "in-place")[EMBEDDING][101], after[45])
    with pytest.raises(reloom.ReloomError, match="has the token 44") as refusal:
        reloom.edit(source, tmp_path / "no", vocab_size=44)
    assert refusal.value.accept == ["tokens"]
    reloom.edit(source, tmp_path / "trimmed", vocab_size=45)
    assert torch.equal(tensors_in(tmp_path / "trimmed")[EMBEDDING], before[:45])


@pytest.mark.parametrize("seed", range(6))
def test_any_choice_of_rows_through_any_window(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr("reloom.tensor.gathered.STEP", draw.choice([40, 400]))
    monkeypatch.setattr("reloom.tensor.gathered.GAP_WORTH_A_REQUEST", draw.choice([1, 100]))
    table = np.random.default_rng(seed).normal(size=(60, 7)).astype(BFLOAT16)
    pieces = [[n] for n in range(seed)] + [draw.choices(range(60), k=draw.randrange(4)) for _ in range(80)]
    wanted = np.stack([table[rows or slice(50)].astype(float).mean(0) for rows in pieces]).astype(np.float32)
    tensor, top, left = (
        Choice.of(pieces, 50).applied(from_array(table), "table"),
        draw.randrange(9),
        draw.randrange(4),
    )
    assert np.array_equal(
        tensor.window((top, left), (70, 3)).read(), wanted.astype(BFLOAT16)[top:, left:][:70, :3]
    )


def test_the_optimizers_state_follows(tmp_path):
    source = GOLDEN / "state-zero3-qwen3-tied-w3/checkpoint"
    old = Opening(optimizer=True).model(source)
    size = old.structure["vocab_size"]
    edits = {"layers": [1, 0, 1], "vocab_size": size + 3, "untie": True, "optimizer": True}
    reloom.edit(source, tmp_path / "out", "dcp", check=True, **edits)
    new = Opening(optimizer=True).model(tmp_path / "out")
    assert new.training.step == old.training.step and new.training.members.keys() == new.weights.keys()
    for kind in ("exp_avg", "exp_avg_sq"):
        before, after = (model.training.moments[kind] for model in (old, new))
        assert np.array_equal(after["layers.2.mlp.up.weight"].read(), before["layers.1.mlp.up.weight"].read())
        words, head = before["embedding.words.weight"].read(), after["lm_head.output.weight"].read()
        assert np.array_equal(head[:size], words) and np.allclose(head[size:], words.mean(0), atol=1e-9)
    with pytest.raises(reloom.ReloomError, match="no meaning"):
        reloom.edit(source, tmp_path / "no", "dcp", experts=4, experts_per_token=2, optimizer=True)
