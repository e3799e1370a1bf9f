"""Each family's table, held to transformers itself."""

import dataclasses
import re

import pytest
import torch
import transformers

import reloom
from reloom.families import FAMILIES
from reloom.model.differences import differences
from reloom.model.vision import TOWERS
from tests.files import assert_same_tensors, editing_json, tensors_in
from tests.models import (
    AS_ANOTHER,
    MORE_RECIPES,
    OLMO_RECIPES,
    QWEN4_INDEX,
    RECIPES,
    build,
    first_output,
    loaded,
    saved,
)

IN_TRANSFORMERS = [model_type for model_type in FAMILIES if model_type not in AS_ANOTHER]
HEADS = [(recipe, name) for recipe in ("llama", "gpt2", "bert") for name in FAMILIES[recipe].classes]

# Keys that act only in training or generation, or that are decided from the tensors.
NOT_ARITHMETIC = re.compile(
    ".*(dropout.*|pdrop|_token_id)|summary_.*|initializer_.*|use_cache|pretraining_tp|reorder_and_upcast_attn"
    "|output_router_logits|router_aux_loss_coef|router_jitter_noise|original_max_position_embeddings"
)
_MAMBA_TRAINING = {"time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"}
_MAMBA_KERNELS = {"use_mamba_kernels", "chunk_size", "mamba_ssm_cache_dtype", "residual_in_fp32"}
_UNREAD = {
    "expand",
    "sliding_window",
    "n_shared_experts",
    "num_logits_to_keep",
}
_UNREAD |= {"moe_shared_expert_overlap", "num_nextn_predict_layers", "mtp_layers_block_type"}
IGNORED_BY_ITS_CODE = {
    "gpt_oss": {"hidden_act"},
    "ernie4_5_moe": {"num_mtp_layers"},  # whose tensors do not fit the table
    "falcon_h1": {
        "mamba_chunk_size",
        "num_logits_to_keep",
        "mamba_expand",
    },  # the last is read, and mamba_d_ssm written
    # The tower ignores the first two, and the last is an id.
    "gemma4": {"attention_bias", "max_position_embeddings", "eoa_token_index"},
    "glm5_next": {"image_size"},  # of the tower
    "gpt_neox": {"is_decoder"},
    "hy_v3": {"enable_moe_fp32_combine"},  # a precision
    "inkling2": {
        "mlp_ratio",
        "layer_scale_init_value",
        "text_hidden_size",
    },  # The first is read, the last written.
    "muse_spark": {"max_position_embeddings"},  # of the tower
    "nemotron_h": _MAMBA_TRAINING | _MAMBA_KERNELS | _UNREAD,
    **{model_type: {"head_dim"} for model_type in ("deepseek_v2", "deepseek_v32", "glm_moe_dsa")},
}


def config_class(model_type):
    return transformers.CONFIG_MAPPING["deepseek_v3" if model_type == "kimi_k2" else model_type]


def default_config(model_type):
    # transformers cannot run DeepSeek-V2 without the first, and gives Gemma 4 no tower unasked.
    stated = {"deepseek_v2": {"num_experts_per_tok": 6}, "gemma4": {"vision_config": {}, "audio_config": {}}}
    index = QWEN4_INDEX | {"indexer_head_dim": 256}  # It cannot build Qwen4-Exp without one.
    stated |= {"qwen4_exp_text": index, "qwen4_exp": {"text_config": index}}
    return config_class(model_type)(**stated.get(model_type, {}))


def complete_config(model_type):
    return FAMILIES[model_type].respelt(default_config(model_type).to_dict())


@pytest.mark.parametrize("recipe", RECIPES | MORE_RECIPES | OLMO_RECIPES)
def test_every_family_keeps_its_tensors_and_outputs(recipe, hf_folder, tmp_path):
    source = hf_folder(recipe)
    report = reloom.convert(source, tmp_path / "out", max_shard_size="20kB")
    assert reloom.open(source).architecture is not None
    assert (report.changes, report.warnings) == ([], [])
    wanted = tensors_in(source)
    # Its tied head is stored too, since transformers 4 would scale the logits of a tied one.
    if recipe.startswith("mt5"):
        wanted["lm_head.weight"] = wanted["shared.weight"]
    # These are written as they were published, which every release of transformers that has them reads.
    if recipe == "gemma3":
        wanted = {
            name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in wanted.items()
        }
    if recipe == "qwen3_vl_moe":
        wanted = {name: t.mT.contiguous() if ".experts." in name else t for name, t in wanted.items()}
    if recipe == "deepseek_v4":
        for saved_as, published in {
            "model.": "",
            "_tokens": "",
            "head.hc": "head",
            "attn.norm": "attn.kv_norm",
        }.items():
            wanted = {name.replace(saved_as, published): t for name, t in wanted.items()}
    assert_same_tensors(tensors_in(tmp_path / "out"), wanted)
    assert torch.equal(first_output(loaded(tmp_path / "out")), first_output(loaded(source)))


@pytest.mark.parametrize(
    "recipe",
    [
        "nemotron_h-experts",
        "hy_v3",
        "minimax_m2",
        "gpt_neox",
        "gemma3",
        "qwen2_5_vl",
        "qwen3_vl_moe",
        "mistral3",
        "ernie4_5_moe",
        "exaone_moe",
        "mimo_v2_flash",
        "sarvam_moe",
        "deepseek_v4",
        "minimax_m3_vl",
        "qwen4_exp",
        "kimi_k25",
        "glm5_next",
        "inkling2",
    ],
)
def test_a_model_whose_names_in_memory_differ_is_filled(recipe, hf_folder):
    model, wanted = build(recipe), build(recipe).state_dict()
    for tensor in model.state_dict().values():
        tensor.zero_()
    result = reloom.load_into(model, hf_folder(recipe))
    assert (result.left, result.unused) == ([], [])
    assert_same_tensors(model.state_dict(), wanted)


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


@pytest.mark.parametrize("as_stored", [True, False])
def test_kimi_k25_as_transformers_saves_it_is_the_published_model(as_stored, hf_folder, tmp_path):
    build("kimi_k25").save_pretrained(tmp_path / "saved", save_original_format=as_stored)
    reloom.convert(tmp_path / "saved", tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(hf_folder("kimi_k25")))


def test_kimi_k25s_own_keys_for_its_tower_are_enough(hf_folder, tmp_path):
    reloom.convert(source := hf_folder("kimi_k25"), own := tmp_path / "own")
    with editing_json(own / "config.json") as config:
        tower = config["vision_config"]
        config["vision_config"] = {
            k: v for k, v in tower.items() if not {f"vt_{k}", f"init_{k}"} & tower.keys()
        }
        del config["image_token_id"], config["projection_hidden_size"], config["projection_layer_norm_eps"]
    reloom.convert(own, tmp_path / "out")
    assert torch.equal(first_output(loaded(tmp_path / "out")), first_output(loaded(source)))
    with editing_json(own / "config.json") as config:
        config["vision_config"]["num_attention_heads"] = 4
    with pytest.raises(reloom.ReloomError, match="vt_num_attention_heads mean the same, but differ"):
        reloom.convert(own, tmp_path / "run", "megatron")


@pytest.mark.parametrize("model_type", ["llama", "t5", "bert", "qwen3_vl", "nemotron_h", "inkling2"])
def test_every_family_can_say_how_near_it_comes_to_another(model_type):
    structure = FAMILIES[model_type].structure(complete_config(model_type))
    assert model_type in [name for name, family in FAMILIES.items() if not family.losses(structure)]


def own_fields(config_class):
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    return {field.name for field in dataclasses.fields(config_class)} - inherited


@pytest.mark.parametrize("model_type", IN_TRANSFORMERS)
def test_no_setting_of_transformers_is_overlooked(model_type):
    family = FAMILIES[model_type]
    unmapped = own_fields(config_class(model_type)) - family.keys
    if family.text:
        config, tower = (
            default_config(model_type),
            TOWERS[family.structure(complete_config(model_type))["vision"]],
        )
        unmapped |= own_fields(type(config.text_config)) - family.text.keys
        unmapped |= own_fields(type(config.vision_config)) - {*tower.config, "rope_parameters"}
        if "audio_config" in tower.links:
            unmapped |= own_fields(type(config.audio_config)) - {*tower.links["audio_config"]}
    unmapped -= IGNORED_BY_ITS_CODE.get(model_type, set())
    assert [key for key in unmapped if not NOT_ARITHMETIC.fullmatch(key)] == []


@pytest.mark.parametrize("model_type", IN_TRANSFORMERS)
def test_an_absent_key_means_what_it_means_to_transformers(model_type):
    family, complete = FAMILIES[model_type], complete_config(model_type)
    wanted, compared = family.structure(complete), 0
    by_tensors = {"num_nextn_predict_layers", "num_mtp_layers"}
    keys = family.keys & complete.keys() - {*by_tensors, "text_config"}
    configs = {key: without(complete, key) for key in keys - {"vision_config", "audio_config"}}
    # Mistral 3's default is a published model, and not its parts' own defaults.
    for part in ("text_config", "vision_config") if family.text and model_type != "mistral3" else ():
        configs |= {
            f"{part}.{key}": complete | {part: without(complete[part], key)}
            for key in complete[part].keys() - by_tensors
        }
    for key, config in configs.items():
        try:
            got = family.structure(config)
        except reloom.ReloomError as refusal:
            assert "is not recorded" in str(refusal)
        else:
            assert differences(got, wanted) == {}, key
            compared += 1
    assert compared >= 3


def without(config, key):
    return {name: value for name, value in config.items() if name != key}
