"""The families that have tests of their own, between Hugging Face and Megatron, with no Megatron installed."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file

import reloom
from reloom.layouts.megatron.formats.stacking import unstack
from reloom.layouts.megatron.settings.plain_form import in_plain_form
from reloom.model.ledger import Ledger
from reloom.tensor.computed import affine
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Zeros, stack
from tests.files import assert_same_tensors, config_of, editing_json, editing_tensors, tensors_in
from tests.megatron.runs import FORMATS, assert_holds, editing_file, rank_state, set_args, written
from tests.models import AS_ANOTHER, MORE_RECIPES, YARN, first_output, loaded, saved
from tests.predictions import with_prediction_layer
from tests.released.fingerprints import recorded

# Megatron's args do not tell these from an earlier family, which computes the same.
READ_AS_ANOTHER = {"hy_v3", "qwen3_5_moe_text", "sarvam_moe", "sarvam_mla"}
# One for each block or tower that is cut between ranks in a way of its own.
CUT_ANEW = ["muse_spark", "qwen4_exp_text", "falcon_h1", "t5-untied", "gemma4_text-experts"]
CUT_ANEW += [
    "glm_moe_dsa",
    "nemotron_h-latent",
    "minimax_m2",
    "gemma3",
    "qwen3_vl_moe",
    "qwen3_5",
    "mistral3",
    "kimi_k25",
    "glm5_next",
    "inkling2",
]
IN_ONE_STAGE = (
    "t5",
    "mt5",
    "gemma4",
    "deepseek_v4",
    "minimax_m3",
    "beam",
    "muse_spark",
    "qwen4_exp",
    "glm5_next",
    "inkling2",
)
_GROWING = YARN | {"rope_theta": 5000.0, "llama_4_scaling_beta": 0.1}


def as_written(source):
    """Some are written as they were published, which transformers 5 reads and no longer saves."""
    if source.name not in ("gemma3", "qwen3_vl_moe", "mt5-deeper", "deepseek_v4"):
        return source
    reloom.convert(source, source.with_name("written"))
    return source.with_name("written")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "to"),
    [
        *((recipe, "megatron") for recipe in MORE_RECIPES),
        *((recipe, "megatron-legacy") for recipe in CUT_ANEW),
    ],
)
def test_the_checkpoint_alone_gives_the_model_back(recipe, to, hf_folder):
    source = hf_folder(recipe)
    named = {"set": {"model_type": recipe}} if recipe in READ_AS_ANOTHER else {}
    assert_holds(
        written(
            source,
            to,
            tp=1 if recipe in ("olmoe", "minimax_m2", "deepseek_v4") else 2,
            pp=1 if recipe.startswith(IN_ONE_STAGE) else 2,
        ),
        as_written(source),
        **named,
    )


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("deepseek_v2", {"num_experts_per_tok": 4}, "router_group_score_experts is 1, but would become 2"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"] * 2}, "window"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "logit_cap is 30.0"),
        ("ministral3", {"rope_parameters": _GROWING}, "query_growth is 0.1"),
        ("exaone4", {"sliding_windows": [5, 5, 0, 7]}, "transformers ignores sliding_windows"),
        ("exaone_moe", {"swiglu_limits": [0, 0, 7, 7]}, "swiglu_limits"),
        ("mimo_v2_flash", {"swa_rope_theta": 7.0}, "transformers ignores swa_rope_theta"),
        ("ernie4_5_moe", {"moe_norm_min": 0.5}, "moe_norm_min"),
        ("bailing_moe_v2", {"score_function": "softmax"}, "score_function"),
        ("falcon_h1", {"mamba_norm_before_gate": True}, "mamba_norm_before_gate"),
        ("t5-untied", {"scale_decoder_outputs": True}, "scaled_logits is True"),
        (
            "t5-untied",
            {"relative_attention_max_distance": 64},
            "relative_distance is 64, but would become 128",
        ),
        ("gemma4_text", {"rms_norm_eps": 1e-5}, "value_norm_eps is 1e-05, but would become 1e-06"),
        ("deepseek_v4", {"hc_eps": 1e-4}, "stream_eps is 0.0001, but would become 1e-06"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("gpt_neox", {"use_parallel_residual": True}, "use_parallel_residual"),
        ("nemotron_h", {"layer_norm_epsilon": 1e-6}, "mamba_norm_eps is 1e-06, but would become 1e-05"),
        ("nemotron_h", {"time_step_limit": [0.0, 0.5]}, "time_step_limit"),
    ],
)
def test_a_setting_with_no_counterpart_is_refused(recipe, settings, cause, hf_folder, tmp_path):
    source = hf_folder(recipe)
    with editing_json(source / "config.json") as config:
        config |= settings
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(source, tmp_path / "run", "megatron")


@pytest.mark.parametrize("pattern", ["M-GM", "M-*M/M*", "*--*"])
def test_a_hybrid_of_other_layers_is_refused(pattern, hf_folder):
    run = written(hf_folder("nemotron_h"))
    set_args(run, hybrid_layer_pattern=pattern)
    with pytest.raises(reloom.ReloomError, match="hybrid_layer_pattern"):
        reloom.open(run)


def test_every_recipe_is_recorded():
    assert {*MORE_RECIPES, *AS_ANOTHER, "kimi_k2"} - recorded().keys() == set()


def test_a_model_that_only_bridge_builds_is_written_for_it(hf_folder, tmp_path):
    report = reloom.convert(source := hf_folder("gemma2"), tmp_path / "run", "megatron")
    assert not report.load_flags and "Megatron-Bridge builds it up to 0.6.2" in report.warnings[0]
    assert (tmp_path / "run" / "iter_0000000" / "run_config.yaml").is_file()
    for options in ({"for_": "megatron-lm"}, {"impl": "local"}):
        with pytest.raises(reloom.ReloomError, match="Megatron-LM has no flags for this model"):
            reloom.convert(source, tmp_path / "other", "megatron", **options)


@pytest.mark.parametrize(
    "recipe", ["minimax_m2", "gemma3", "qwen3_5", "mistral3", "mimo_v2_flash", "ernie4_5_moe"]
)
def test_its_run_config_alone_gives_the_model_back(recipe, hf_folder):
    run = written(source := hf_folder(recipe), "megatron", pad_vocab_multiple=1)
    with editing_file(run / "iter_0000000" / "common.pt") as common:
        del common["args"]
    assert_holds(run, as_written(source))


def test_a_norm_across_heads_is_not_cut_between_files(hf_folder):
    with pytest.raises(reloom.ReloomError, match="norm across heads"):
        written(hf_folder("olmoe"), tp=2)


def test_a_family_whose_code_is_its_own_keeps_it(hf_folder, tmp_path):
    source = hf_folder("kimi_k2")
    reloom.convert(source, tmp_path / "run", "megatron")
    reloom.convert(tmp_path / "run", back := tmp_path / "back")
    assert_same_tensors(tensors_in(back), tensors_in(source))
    config = config_of(back)
    assert (config["model_type"], config["rope_scaling"]["beta_fast"]) == ("kimi_k2", 1)
    assert config["auto_map"] == config_of(source)["auto_map"]
    assert (back / "modeling_deepseek.py").read_text() == (source / "modeling_deepseek.py").read_text()


@pytest.mark.parametrize("to", FORMATS)
def test_a_vision_model_keeps_its_prediction_layer_and_its_other_keys(to, hf_folder, tmp_path):
    source = with_prediction_layer(hf_folder("qwen3_5_moe"))
    (source / "video_preprocessor_config.json").write_text("{}")
    reloom.convert(source, tmp_path / "run", to, tp=2, pp=2, ep=2, check=True)
    assert_holds(tmp_path / "run", source)
    assert config_of(tmp_path / "back")["text_config"]["eos_token_id"] == 2
    assert (tmp_path / "back" / "video_preprocessor_config.json").is_file()


def test_a_flat_config_and_set_reach_the_language_model(hf_folder, tmp_path):
    source = hf_folder("qwen2_5_vl")
    wanted = first_output(loaded(source))
    with editing_json(source / "config.json") as config:  # as Qwen2.5-VL was published
        config |= config.pop("text_config") | {"model_type": "qwen2_5_vl", "rope_theta": 7.0}
        config["rope_scaling"] = {
            "type": "mrope",
            "mrope_section": config.pop("rope_parameters")["mrope_section"],
        }
    reloom.convert(source, tmp_path / "out", set={"rope_theta": 5000.0})
    assert torch.equal(first_output(loaded(tmp_path / "out")), wanted)
    assert config_of(tmp_path / "out")["rope_theta"] == 5000


def test_a_run_without_the_tower_is_refused(hf_folder):
    run = written(hf_folder("qwen3_5_text"), "megatron")
    with pytest.raises(reloom.ReloomError, match=r"holds a language model alone.*qwen3_5_text"):
        reloom.open(run, config=hf_folder("qwen3_5"))


@pytest.mark.parametrize(
    ("recipe", "text_class", "layout"),
    [
        ("qwen3_5", "Qwen3_5ForCausalLM", "megatron"),
        ("qwen3_vl", "Qwen3ForCausalLM", "megatron-legacy"),
        ("qwen2_5_vl", "Qwen2ForCausalLM", "megatron"),
        ("gemma3", "Gemma3ForCausalLM", "megatron"),
    ],
)
def test_a_run_without_the_tower_takes_it_from_the_base(recipe, text_class, layout, hf_folder, tmp_path):
    base, text_class = hf_folder(recipe), getattr(transformers, text_class)
    (base / "preprocessor_config.json").write_text("{}")
    trained = loaded(base)
    for parameter in trained.model.language_model.parameters():
        parameter.data *= 1.05
    keys = trained.config.text_config.to_dict() | {"tie_word_embeddings": trained.config.tie_word_embeddings}
    if "_vl" in recipe:  # for text alone, the sections of their rope make no difference
        keys["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": keys["rope_parameters"]["rope_theta"],
        }
    text = text_class(text_class.config_class(**{k: v for k, v in keys.items() if k != "model_type"}))
    text.model, text.lm_head = trained.model.language_model, trained.lm_head
    text.save_pretrained(tmp_path / "alone", save_original_format=False)
    reloom.convert(written(tmp_path / "alone", layout), tmp_path / "out", base=base, check=True)
    assert torch.equal(first_output(loaded(tmp_path / "out")), first_output(trained))
    assert (tmp_path / "out" / "preprocessor_config.json").exists()


def test_a_run_with_its_tower_takes_no_base(hf_folder):
    with pytest.raises(reloom.ReloomError, match="is a whole model"):
        reloom.open(written(base := hf_folder("qwen3_vl"), "megatron"), base=base)


def test_a_tower_that_lacks_a_tensor_is_refused(hf_folder):
    with editing_tensors(source := hf_folder("qwen3_vl")) as tensors:
        del tensors["model.visual.blocks.1.norm2.bias"]
    with pytest.raises(reloom.ReloomError, match=r"lacks .*blocks\.1\.norm2\.bias"):
        written(source, "megatron")


@pytest.mark.parametrize(
    ("recipe", "key", "value", "cause"),
    [
        ("qwen3_vl", "hidden_act", "silu", "vision_config"),
        ("qwen3_vl", "rope_parameters", {"rope_theta": 500.0}, "vision_config"),
        ("qwen2_5_vl", "depth", 10**9, "limit"),
    ],
)
def test_a_tower_that_bridge_cannot_build_is_refused(recipe, key, value, cause, hf_folder):
    with editing_json((source := hf_folder(recipe)) / "config.json") as config:
        config["vision_config"][key] = value
    with pytest.raises(reloom.ReloomError, match=cause):
        written(source, "megatron")


@pytest.mark.parametrize(
    ("recipe", "epsilon", "words"), [("glm4_moe_lite", 1e-5, "latents"), ("gemma2", 1e-6, "output of")]
)
def test_an_epsilon_that_one_side_fixes_is_told(recipe, epsilon, words, hf_folder, tmp_path):
    report = reloom.convert(hf_folder(recipe), tmp_path / "run", "megatron", set={"rms_norm_eps": epsilon})
    assert any(words in warning for warning in report.warnings)


def test_experts_stacked_by_layer_under_a_prefix_keep_their_places():
    """As Megatron-Bridge saves Qwen3-VL. With as many experts as layers, no shape would show a swap."""
    ledger, parts = Ledger(), [[Zeros((1, 1), FLOAT32) for _ in range(2)] for _ in range(2)]
    parts[0][1] = affine(parts[0][1], "marked", shift=1.0, dtype=FLOAT32)
    ledger.add(
        {
            "language_model.decoder.layers.mlp.experts.experts.linear_fc2.weight": stack(
                list(map(stack, parts))
            )
        }
    )
    unstack(ledger, {})
    marked = [name for name, tensor in ledger.tensors.items() if next(tensor.blocks()).any()]
    assert marked == ["decoder.layers.0.mlp.experts.local_experts.1.linear_fc2.weight"]


def test_interleaved_experts_are_read_only_as_weights_that_0_21_saved():
    older = {"moe_mlp_glu_interleave_size": 4}
    newer = older | {"rmsnorm_weight_decay_mult": 1.0}
    cases = [(newer,), (newer, True), (older,)]
    assert [in_plain_form(*case)["moe_mlp_glu_interleave_size"] for case in cases] == [None, 4, 4]


@pytest.mark.parametrize("recipe", ["exaone_moe", "mimo", "mimo_v2_flash", "bailing_moe_v2", "deepseek_v4"])
def test_a_prediction_layer_of_another_form_comes_back(recipe, hf_folder):
    source = with_prediction_layer(hf_folder(recipe))
    assert_holds(
        written(source, tp=1 if recipe == "deepseek_v4" else 2),
        as_written(source),
        set={"model_type": recipe},
    )


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("recipe", ["nemotron_h", "nemotron_h-latent"])
def test_nemotrons_prediction_layer_is_two_single_blocks(recipe, to, hf_folder, tmp_path):
    source = with_prediction_layer(hf_folder(recipe))
    flags = reloom.convert(source, tmp_path / "run", to, tp=2, pp=2).load_flags
    assert ("M-|*M/*-" if recipe == "nemotron_h" else "ME|*E/*E") in flags
    assert_holds(tmp_path / "run", source)
    reloom.convert(tmp_path / "run", tmp_path / "without", drop=["mtp.*"])
    assert config_of(tmp_path / "without")["num_nextn_predict_layers"] == 0


@pytest.mark.parametrize("kinds", [["mamba", "moe"], ["attention", "mlp"], ["attention", "moe", "moe"]])
def test_another_prediction_layer_of_nemotron_is_refused(kinds, hf_folder):
    source = with_prediction_layer(hf_folder("nemotron_h-experts"))
    with pytest.raises(reloom.ReloomError, match="mtp_layers_block_type is"):
        written(source, "megatron", set={"mtp_layers_block_type": kinds})


@pytest.mark.parametrize("most", [float("inf"), 1e308, {"__float__": "Infinity"}, "Infinity", 1e3])
def test_mambas_step_has_no_limit_however_infinity_is_spelt(most, hf_folder):
    with editing_json((source := hf_folder("nemotron_h")) / "config.json") as config:
        config["time_step_limit"] = [0.0, most]
    assert bool(reloom.open(source).structure.other) == (most == 1e3)


def test_mimos_projection_takes_the_embedding_first_in_megatron(hf_folder):
    source = with_prediction_layer(hf_folder("mimo"))
    hidden, embedding = tensors_in(source)["model.mtp_layers.0.input_proj.weight"].chunk(2, 1)
    stored = rank_state(written(source), "00")["mtp.layers.0.eh_proj.weight"]
    assert torch.equal(stored, torch.cat([embedding, hidden], 1))


def test_ernies_experts_may_skip_layers_and_end_early(tmp_path):
    settings = {"num_hidden_layers": 6, "moe_layer_start_index": 0, "moe_layer_interval": 2}
    source = saved(
        tmp_path / "hf", "ernie4_5_moe", **settings, moe_layer_end_index=4, moe_num_shared_experts=0
    )
    assert_holds(written(source, "megatron"), source)
    assert torch.equal(first_output(loaded(tmp_path / "back")), first_output(loaded(source)))


def test_a_provider_that_keeps_groups_whole_refuses_more_ranks(hf_folder):
    with pytest.raises(reloom.ReloomError, match="--tp 4 does not divide a layer's 2 key/value heads"):
        written(hf_folder("mimo_v2_flash"), tp=4)


@pytest.mark.parametrize("consumer", ["bridge", "ms-swift"])
def test_a_classifier_is_written_for_those_that_build_its_head(consumer, tmp_path):
    source = saved(tmp_path / "hf", "llama-tied", "LlamaForSequenceClassification", num_labels=3)
    report = reloom.convert(source, tmp_path / "run", "megatron", for_=consumer, tp=2, pp=2, check=True)
    assert any("score.weight becomes the output_layer" in warning for warning in report.warnings)
    assert_holds(tmp_path / "run", source)
    with pytest.raises(reloom.ReloomError, match="--for bridge or --for ms-swift"):
        reloom.convert(source, tmp_path / "other", "megatron", for_="verl")


@pytest.mark.parametrize(
    ("recipe", "option"), [("deepseek_v4", "tp"), ("gemma4_text", "pp"), ("falcon_h1", "vpp")]
)
def test_a_division_that_a_provider_lacks_is_refused(recipe, option, hf_folder):
    with pytest.raises(reloom.ReloomError, match=f"cannot be divided by --{option}"):
        written(hf_folder(recipe), "megatron", **{option: 2} | ({"pp": 2} if option == "vpp" else {}))


@pytest.mark.parametrize("to", FORMATS)
def test_the_keys_and_values_that_gemma_4_never_reads_are_accounted_for(to, hf_folder, tmp_path):
    idle = "model.layers.4.self_attn.k_proj.weight"
    with editing_tensors(source := hf_folder("gemma4_text")) as tensors:
        tensors[idle] = torch.ones(32, 24)
    assert reloom.convert(source, tmp_path / "run", to, tp=2, check=True).dropped.keys() == {idle}
    dropped = reloom.convert(tmp_path / "run", tmp_path / "back", check=True).dropped
    assert {
        re.sub(r"decoder\.layers\.|_sliding|_global", "", name)
        for name, why in dropped.items()
        if why.startswith("unused")
    } == {
        "24 rows of 2.self_attention.linear_qkv.weight",
        "64 rows of 4.self_attention.linear_qkv.weight",
        "48 rows of 5.self_attention.linear_qkv.weight",
        "4.self_attention.k_layernorm.weight",
        "5.self_attention.k_layernorm.weight",
    }


def test_an_adapter_on_mimos_projection_is_not_moved_unswapped(hf_folder, tmp_path):
    base, module = with_prediction_layer(hf_folder("mimo")), "base_model.model.model.mtp_layers.0.input_proj"
    (adapter := tmp_path / "adapter").mkdir()
    factors = {f"{module}.lora_A.weight": torch.ones(2, 48), f"{module}.lora_B.weight": torch.ones(24, 2)}
    save_file(factors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["input_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(reloom.ReloomError, match="whose inputs Megatron takes in another order"):
        reloom.convert(adapter, tmp_path / "out", "megatron-lora", base=base)


def test_a_setting_of_a_block_that_the_model_lacks_is_no_difference(hf_folder, tmp_path):
    """Dense Nemotron-H has the router of its family, and its Megatron run the default one."""
    run = written(source := hf_folder("nemotron_h"), "megatron")
    reloom.convert(run, tmp_path / "back", check=True)
    assert reloom.diff(run, source).equal


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mlp_layer_types": ["dense", "sparse"] * 2}, "mlp_layer_types"),
        ({"layer_rope_theta": [5000.0, 0, 7.0, 0]}, "layer_rope_theta"),
        ({"attention_bias": True}, "cannot express"),
        ({"tie_word_embeddings": True}, "never ties"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 5000.0}}, "unstretched"),
    ],
)
def test_a_muse_spark_that_bridge_lacks_still_converts_to_hf(settings, cause, tmp_path):
    text = MORE_RECIPES["muse_spark"][1]["text_config"] | settings
    reloom.convert(source := saved(tmp_path / "hf", "muse_spark", text_config=text), tmp_path / "out")
    assert torch.equal(first_output(loaded(tmp_path / "out")), first_output(loaded(source)))
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(source, tmp_path / "run", "megatron")


@pytest.mark.parametrize("recipe", ["qwen4_exp_text", "qwen4_exp", "muse_spark"])
def test_a_prediction_layer_that_the_table_lacks_stays_in_hf(recipe, hf_folder, tmp_path):
    wanted = first_output(loaded(source := hf_folder(recipe)))
    with editing_tensors(source) as tensors:
        tensors["mtp.fc_hidden.weight"] = torch.ones(24, 24)
    reloom.convert(source, tmp_path / "out")
    assert_same_tensors(tensors_in(tmp_path / "out"), tensors_in(source))
    with editing_tensors(tmp_path / "out") as tensors:
        del tensors["mtp.fc_hidden.weight"]
    assert torch.equal(first_output(loaded(tmp_path / "out")), wanted)
    with pytest.raises(reloom.ReloomError, match=r"mtp\.fc_hidden"):
        reloom.convert(source, tmp_path / "run", "megatron")
    reloom.convert(written(source, "megatron", drop=["mtp.*"]), tmp_path / "back")
    torch.testing.assert_close(first_output(back := loaded(tmp_path / "back")), wanted)
    if recipe != "muse_spark":  # The n-grams depend on it, so the run itself records it.
        assert back.config.get_text_config().eos_token_id == [40, 2]


@pytest.mark.parametrize(
    "settings", [{"split_ngram_parts": 1}, {"ple_layer_ids": []}, {"ple_layer_ids": [3]}]
)
def test_qwen4_with_other_ngram_tables_comes_back(settings, tmp_path):
    source = saved(tmp_path / "hf", "qwen4_exp_text", **settings)
    assert_holds(written(source, "megatron", tp=2), source)


def test_qwen4_with_other_parts_than_its_config_says_still_converts_to_hf(hf_folder, tmp_path):
    with editing_json((source := hf_folder("qwen4_exp_text")) / "config.json") as config:
        config["split_ngram_parts"] = 512
    reloom.convert(source, tmp_path / "out")
    assert torch.equal(first_output(loaded(tmp_path / "out")), first_output(loaded(source)))
    with pytest.raises(reloom.ReloomError, match="shard_0"):
        reloom.convert(source, tmp_path / "run", "megatron")
