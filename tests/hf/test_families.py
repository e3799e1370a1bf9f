"""Each family's table, held to transformers itself."""

import dataclasses
import re

import pytest
import torch
import transformers

import reloom
from reloom.families import FAMILIES
from reloom.model.differences import differences
from reloom.model.rope import with_flat_rope
from tests.files import assert_same_tensors, tensors_in
from tests.models import RECIPES, build, first_output, loaded, saved

HEADS = [(recipe, name) for recipe in ("llama", "gpt2", "bert") for name in FAMILIES[recipe].classes]

# Keys that act only in training or generation, or that are decided from the tensors.
NOT_ARITHMETIC = re.compile(
    ".*(dropout.*|pdrop|_token_id)|summary_.*|initializer_.*|use_cache|pretraining_tp|reorder_and_upcast_attn"
    "|output_router_logits|router_aux_loss_coef|router_jitter_noise|original_max_position_embeddings"
)
IGNORED_BY_ITS_CODE = {"gpt_oss": {"hidden_act"}}


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_family_keeps_its_tensors_and_outputs(recipe, hf_folder, tmp_path):
    source = hf_folder(recipe)
    report = reloom.convert(source, tmp_path / "out", max_shard_size="20kB")
    assert reloom.open(source).architecture is not None
    assert (report.changes, report.warnings) == ([], [])
    wanted = tensors_in(source)
    if (
        recipe == "mt5"
    ):  # its tied head is stored too, since transformers 4 would scale the logits of a tied one
        wanted["lm_head.weight"] = wanted["shared.weight"]
    assert_same_tensors(tensors_in(tmp_path / "out"), wanted)
    assert torch.equal(first_output(loaded(tmp_path / "out")), first_output(loaded(source)))


@pytest.mark.parametrize(("recipe", "class_name"), HEADS)
def test_every_class_is_written_as_itself(recipe, class_name, tmp_path):
    source = saved(tmp_path / "in", recipe, class_name, num_labels=5 if "Classif" in class_name else 2)
    reloom.convert(source, tmp_path / "out")
    model = loaded(tmp_path / "out")
    assert type(model).__name__ == class_name
    assert torch.equal(first_output(model), first_output(loaded(source)))


@pytest.mark.parametrize("recipe", ["mixtral", "qwen2_moe", "deepseek_v3"])
def test_fused_experts_are_the_same_model(recipe, hf_folder, tmp_path):
    build(recipe).save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in tensors_in(tmp_path / "fused"))
    reloom.convert(tmp_path / "fused", tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(hf_folder(recipe)))


def own_fields(config_class):
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    return {field.name for field in dataclasses.fields(config_class)} - inherited


@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_setting_of_transformers_is_overlooked(model_type):
    unmapped = own_fields(transformers.CONFIG_MAPPING[model_type]) - FAMILIES[model_type].keys
    unmapped -= IGNORED_BY_ITS_CODE.get(model_type, set())
    assert [key for key in unmapped if not NOT_ARITHMETIC.fullmatch(key)] == []


@pytest.mark.parametrize("model_type", FAMILIES)
def test_an_absent_key_means_what_it_means_to_transformers(model_type):
    family, complete = FAMILIES[model_type], transformers.CONFIG_MAPPING[model_type]().to_dict()
    complete = with_flat_rope(complete)
    wanted, compared = family.structure(complete), 0
    for key in family.keys & complete.keys() - {"num_nextn_predict_layers", "num_mtp_layers"}:
        try:
            got = family.structure({name: value for name, value in complete.items() if name != key})
        except reloom.ReloomError as refusal:
            assert "is not recorded" in str(refusal)
        else:
            assert differences(got, wanted) == {}, key
            compared += 1
    assert compared >= 3
