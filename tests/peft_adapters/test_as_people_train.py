"""Adapters as trainers really leave them. The real peft is the judge."""

import json
import shutil
import time

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings, strategies
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file

import reloom
from reloom.model.patterns import Patterns
from reloom.opening import checkpoints
from tests.files import config_of, editing_json, tensors_in
from tests.models import DECODER, ENCODER, build, first_output, loaded, randomised, token_ids
from tests.peft_adapters.test_exporting import in_verl, trained
from tests.peft_adapters.test_merging import EXPERTS, adapted, assert_computes, merged, prepared

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:peft")
FILE, CONFIG = "adapter/adapter_model.safetensors", "adapter/adapter_config.json"


def refusal_of(folder, **options):
    with pytest.raises(reloom.ReloomError) as refusal:
        merged(folder, "refused", **options)
    return refusal.value


def edit(folder, **keys):
    with editing_json(folder / CONFIG) as config:
        config |= keys


def rewrite(folder, change):
    save_file(
        {name: change(name, t).clone().contiguous() for name, t in load_file(folder / FILE).items()},
        folder / FILE,
    )


def test_square_experts_of_an_older_peft_are_turned(tmp_path):
    wanted = prepared(tmp_path, "qwen3_moe", {"moe_intermediate_size": 24}, target_parameters=EXPERTS[1:])
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / FILE).items()}
    for name in [
        name for name in tensors if "experts.lora_A" in name
    ]:  # Each factor takes the other's place.
        down, up = tensors[name].view(12, 3, 24), tensors[other := name.replace("_A", "_B")].view(24, 3, 12)
        tensors[name] = up.permute(2, 1, 0).reshape(36, 24).contiguous()
        tensors[other] = down.permute(2, 1, 0).reshape(24, 36).contiguous()
    save_file(tensors, tmp_path / FILE)
    edit(tmp_path, peft_version="0.18.0")
    merged(tmp_path)
    assert_computes(tmp_path, wanted)


def test_a_saved_module_takes_the_bases_dtype(tmp_path):
    build("qwen2").bfloat16().save_pretrained(tmp_path / "base")
    adapted(tmp_path, loaded(tmp_path / "base"), modules_to_save=["lm_head"])
    merged(tmp_path)
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "out").values()} == {torch.bfloat16}


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    strategies.lists(
        strategies.lists(strategies.sampled_from([".", r"\.", "1", "up", "_", ".*", "[01]"]), min_size=1)
    ),
    strategies.lists(strategies.sampled_from(["1", "11", "up", "up_up", "0"]), min_size=1, max_size=4),
    strategies.sampled_from(["", "^"]),
)
def test_a_pattern_chooses_what_it_does_in_peft(parts, words, start):
    patterns, name = {start * (n % 2) + "".join(each[:4]): n for n, each in enumerate(parts)}, ".".join(words)
    assert Patterns("r", patterns).first_for(name, None) == patterns.get(get_pattern_key(patterns, name))


@pytest.mark.parametrize(
    "pattern", ["a{99999999999999999999}", "(.*.*)*x", "((a{999}){999}){999}", "(.|.|.)*x"]
)
def test_no_pattern_hangs(pattern, tmp_path):
    wanted = prepared(tmp_path, sizes={"num_hidden_layers": 1})
    edit(tmp_path, alpha_pattern={pattern: 1})
    started = time.process_time()
    try:
        merged(tmp_path)
        assert_computes(tmp_path, wanted)
    except reloom.ReloomError as refusal:
        assert "alpha_pattern" in str(refusal)
    assert time.process_time() - started < 20


def test_plain_patterns_are_not_tried_one_by_one():
    names = [f"model.layers.{n}.mlp.experts.{m}.up_proj" for n in range(60) for m in range(60)]
    patterns = Patterns("r", {name: number for number, name in enumerate(names)})
    assert not patterns.others and [patterns.first_for(name, None) for name in names] == list(range(3600))


def test_an_alpha_of_zero(tmp_path):
    wanted = prepared(tmp_path)
    edit(tmp_path, lora_alpha=0)
    assert refusal_of(tmp_path).accept == ["idle-adapter"]
    merged(tmp_path, set={"lora_alpha": 5})
    assert_computes(tmp_path, wanted)


def test_weights_beside_the_adapter_are_merged_or_refused(tmp_path):
    (model := build("qwen3_vl")).save_pretrained(tmp_path / "base")
    tower = {name: tensor.mul_(1.5) for name, tensor in model.state_dict().items() if ".visual." in name}
    wanted = adapted(tmp_path, model)
    save_file(
        {f"base_model.model.{name}": t for name, t in tower.items()}, tmp_path / "adapter/vit.safetensors"
    )
    save_file({"v_head.summary.weight": torch.ones(1, 24)}, tmp_path / "adapter/value_head.safetensors")
    assert refusal_of(tmp_path).accept == ["unread-weights"]
    merged(tmp_path, drop="value_head.safetensors")
    assert_computes(tmp_path, wanted)


def test_the_recorded_revision_is_used_and_kept(tmp_path, monkeypatch):
    wanted = prepared(tmp_path)
    randomised(
        "Qwen2ForCausalLM", **DECODER, rope_scaling={"rope_type": "linear", "factor": 9.0}
    ).save_pretrained(tmp_path / "main")
    places, locate = {"owner/base@v1": tmp_path / "base", "owner/base": tmp_path / "main"}, checkpoints.locate
    monkeypatch.setattr(
        checkpoints, "locate", lambda path, **more: locate(places.get(str(path), path), **more)
    )
    edit(tmp_path, base_model_name_or_path="owner/base", revision="v1")
    for base in (None, "owner/base"):
        reloom.convert(tmp_path / "adapter", tmp_path / "out", base=base, overwrite=True)
        assert_computes(tmp_path, wanted)
        record = reloom.convert(
            tmp_path / "adapter", tmp_path / "alone", "peft", base=base, dry_run=True
        ).config
        assert (record["base_model_name_or_path"], record["revision"]) == ("owner/base", "v1")


def test_no_absolute_path_is_recorded(tmp_path):
    prepared(tmp_path)
    edit(tmp_path, base_model_name_or_path=str(tmp_path / "base"))
    for base in (None, tmp_path / "base"):
        reloom.convert(tmp_path / "adapter", tmp_path / "alone", "peft", base=base, overwrite=True)
        assert (
            json.loads((tmp_path / "alone/adapter_config.json").read_text())["base_model_name_or_path"]
            == "base"
        )


def test_an_adapter_is_not_merged_twice_but_a_second_stage_is(tmp_path):
    prepared(tmp_path)
    merged(tmp_path, "first")
    shutil.rmtree(tmp_path / "base")
    reloom.convert(tmp_path / "first", tmp_path / "base")
    assert refusal_of(tmp_path).accept == ["other-base"]
    wanted = adapted(tmp_path, loaded(tmp_path / "base"), size=0.3)
    merged(tmp_path)
    assert_computes(tmp_path, wanted)


def test_an_adapter_does_not_leave_a_run_that_trained_more(tmp_path):
    model, _ = trained(tmp_path)
    in_verl(model.state_dict(), tmp_path / "frozen")
    reloom.convert(tmp_path / "frozen", tmp_path / "alone", "peft", base=tmp_path / "base")
    model.get_input_embeddings().weight.data[77] += 1
    in_verl(model.state_dict(), tmp_path / "run")
    with pytest.raises(reloom.ReloomError, match="embed_tokens") as refusal:
        reloom.convert(tmp_path / "run", tmp_path / "out", "peft", base=tmp_path / "base")
    assert refusal.value.accept == ["other-base"]
    reloom.convert(tmp_path / "run", tmp_path / "out", base=tmp_path / "base")
    assert_computes(tmp_path, first_output(model.eval()))


@pytest.mark.parametrize(
    ("recipe", "rows", "size"),
    [
        ("llama-tied", [50, 3, 4], 101),
        ("llama-tied", [102, 101], 103),
        ("qwen2", {"embed_tokens": [101, 9], "lm_head": [7]}, 102),
    ],
)
def test_trainable_tokens(recipe, rows, size, tmp_path):
    (model := build(recipe)).save_pretrained(tmp_path / "base")
    model.resize_token_embeddings(size, mean_resizing=False)
    wanted = adapted(tmp_path, model, embeddings=size == 102, trainable_token_indices=rows)
    merged(tmp_path)
    assert_computes(tmp_path, wanted)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] == (recipe == "llama-tied")


def test_a_folder_of_several_adapters(tmp_path):
    (model := build("qwen2")).save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config, "policy").eval()
    model.add_adapter("reference", config)
    model.save_pretrained(tmp_path / "adapter")
    assert "policy, reference. Choose one with --pick" in str(refusal_of(tmp_path))
    merged(tmp_path, pick="policy")
    assert_computes(tmp_path, first_output(model))


@pytest.mark.parametrize("base", ["qwen3_5", "llava"])
def test_an_adapter_trained_on_the_text_of_a_vision_model(base, tmp_path):
    if base == "llava":
        tower = {"hidden_size": 16, "intermediate_size": 28, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = randomised("LlavaForConditionalGeneration", text_config=DECODER, vision_config=tower)
        text = transformers.LlamaForCausalLM(model.config.text_config)
        text.model, text.lm_head = model.model.language_model, model.lm_head
        model.save_pretrained(tmp_path / "base")
    else:
        build(base).save_pretrained(tmp_path / "base")
        text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    wanted = adapted(tmp_path, text, task_type="CAUSAL_LM")
    merged(tmp_path)
    torch.testing.assert_close(loaded(tmp_path / "out")(token_ids()).logits, wanted, atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("pretrained", "task", "own"),
    [
        ("RobertaForMaskedLM", "SEQ_CLS", {"target_modules": ["query"]}),
        (
            "DebertaV2ForMaskedLM",
            "SEQ_CLS",
            {"target_modules": ["query_proj"], "modules_to_save": ["pooler"]},
        ),
        ("ModernBertForMaskedLM", "SEQ_CLS", {"target_modules": ["Wqkv"]}),
        ("BertForMaskedLM", "SEQ_CLS", {"target_modules": ["query"], "modules_to_save": ["pooler"]}),
        ("LlamaForCausalLM", "TOKEN_CLS", {}),
    ],
)
def test_a_classifier_adapter_on_a_pretrained_model(pretrained, task, own, tmp_path):
    tokens = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
    randomised(pretrained, **ENCODER, **tokens, pooler_hidden_size=24).save_pretrained(tmp_path / "base")
    kind = f"AutoModelFor{'Sequence' if task == 'SEQ_CLS' else 'Token'}Classification"
    model = getattr(transformers, kind).from_pretrained(tmp_path / "base", num_labels=3)
    wanted = adapted(tmp_path, model, task_type=task, **own)
    merged(tmp_path)
    assert_computes(tmp_path, wanted)
    if "modules_to_save" in own:  # peft does not save a pooler that was random.
        kept = {
            name: tensor.clone()
            for name, tensor in load_file(tmp_path / FILE).items()
            if "pooler" not in name
        }
        save_file(kept, tmp_path / FILE)
        assert "pooler" in str(refusal_of(tmp_path))


def test_experts_of_a_type_without_a_table_keep_their_stored_names(tmp_path):
    model = randomised("PhimoeForCausalLM", **DECODER | {"intermediate_size": 24}, num_local_experts=12)
    model.save_pretrained(tmp_path / "base")
    wanted = adapted(tmp_path, model, target_parameters=EXPERTS)
    merged(tmp_path)
    assert_computes(tmp_path, wanted)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(tmp_path / "base").keys()


def test_unsloths_two_orders_of_experts(tmp_path):
    wanted = prepared(tmp_path, "qwen3_moe", target_parameters=EXPERTS)
    for order in ("rank_major", "grouped_by_expert"):
        edit(tmp_path, lora_B_layout=order, unsloth_fused_expert_lora={"lora_B_layout": order})
        merged(tmp_path, overwrite=True)
        assert_computes(tmp_path, wanted)
        rewrite(tmp_path, lambda n, t: t.view(-1, 3, 12).mT.flatten(1) if "experts" in n and "_B" in n else t)


@pytest.mark.parametrize("recipe", ["qwen2", "hy_v3"])
def test_an_adapter_of_mlx(recipe, tmp_path):
    wanted = prepared(tmp_path, recipe)
    tensors = {
        name.removeprefix("base_model.model.").removesuffix(".weight").lower(): tensor.T.contiguous()
        for name, tensor in load_file(tmp_path / FILE).items()
    }
    (tmp_path / FILE).unlink()
    save_file(tensors, tmp_path / "adapter/adapters.safetensors")
    (tmp_path / CONFIG).write_text(json.dumps({"lora_parameters": {"rank": 3, "scale": 5 / 3}}))
    unknown = [] if recipe == "qwen2" else refusal_of(tmp_path).accept
    assert merged(tmp_path, accept=unknown).accepted == ([] if recipe == "qwen2" else ["mlx-matrices"])
    assert_computes(tmp_path, wanted)
    edit(tmp_path, fine_tune_type="dora")
    assert "MLX" in str(refusal_of(tmp_path))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"modules_to_save": ["norm"]}, "no place for"),
        ({"target_modules": ["embed_tokens"]}, "changes them differently"),
        ({"target_modules": ["embed_tokens"], "use_dora": True}, "another kind of DoRA"),
    ],
)
def test_what_mlx_would_compute_otherwise_is_not_written(settings, complaint, tmp_path):
    prepared(tmp_path, "llama-tied", **settings)
    assert complaint in str(refusal_of(tmp_path, to="mlx-lora"))
