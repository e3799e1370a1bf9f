"""The families that only Bridge builds, and those that it saves in a form of its own, held to Bridge itself."""

import re

import pytest
import tokenizers
import torch
import transformers

import reloom
from tests.files import editing_json, editing_tensors
from tests.frameworks.bridge import judge
from tests.frameworks.bridge.judge import NEWEST, OLDER, MegatronError, bridge_imports, bridge_outputs
from tests.frameworks.bridge.test_judge import TOLERANCE
from tests.models import AS_ANOTHER, BRIDGE_RECIPES, KIMI_YARN, first_output, inputs_for, loaded, saved
from tests.predictions import with_prediction_layer

# Bridge's import of DeepSeek-V4 chooses CUDA kernels for these.
_WITHOUT_KERNELS = {
    "moe_token_dispatcher_type": "alltoall",
    "moe_shared_expert_overlap": False,
    "cross_entropy_loss_fusion": False,
}


def release_for(recipe):
    return OLDER if recipe in ("gemma", "gemma2") else NEWEST


def eager(folder):
    model = loaded(folder)
    model.set_attn_implementation("eager")  # the only one that caps attention's scores
    return model


def in_text(recipe, **settings):
    text = BRIDGE_RECIPES[recipe][1].get("text_config")
    return {"text_config": text | settings} if text else settings


def overrides_for(recipe, tp):
    sizes = {"tensor_model_parallel_size": tp, "expert_tensor_parallel_size": 1}
    sizes |= {"trust_remote_code": True} if recipe == "kimi_k25" else {}
    # Bridge's loader turns this off, and its sparse attention cannot be cut without it.
    sizes |= {"sequence_parallel": tp > 1} if recipe == "glm5_next" else {}
    return sizes | (_WITHOUT_KERNELS if recipe == "deepseek_v4" else {})


def given_to(model):
    """Kimi's tower has a stand-in, which takes what transformers' tower makes of the images."""
    inputs = inputs_for(model.config)
    if model.config.model_type == "kimi_k25":
        features = model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
        inputs["pixel_values"] = torch.stack(features.pooler_output).detach()
    return inputs


def judged(recipe, checkpoint, model, tp=1, rank_files=None, **more):
    return judge._worker(release_for(recipe)).call(
        "tests.frameworks.bridge.harness.families:outputs",
        tp,
        checkpoint=checkpoint,
        rank_files=rank_files,
        inputs=given_to(model),
        lenient=bool(rank_files),  # which are held to the model by its load_state_dict
        overrides=overrides_for(recipe, tp),
        **more,
    )[-1]


def error(name, outputs, model):
    largest = (outputs["logits"][..., :101] - first_output(model)).abs().max().item()
    print(f"{name}: largest error {largest:.1e}")
    return largest


@pytest.mark.parametrize("recipe", [*BRIDGE_RECIPES, "nemotron_h-experts", "qwen3_5_text", "sarvam_mla"])
def test_bridge_builds_and_loads_what_reloom_wrote(recipe, hf_folder, tmp_path):
    model = eager(source := hf_folder(recipe))
    tp = 1 if recipe == "deepseek_v4" else 2  # which Megatron builds at no other
    reloom.convert(source, tmp_path / "out", "megatron", for_="bridge", tp=tp)
    outputs = judged(recipe, tmp_path / "out", model, tp=1 if recipe.startswith("falcon_h1") else tp)
    assert error(recipe, outputs, model) < TOLERANCE


@pytest.mark.parametrize(
    "recipe",
    [recipe for recipe in BRIDGE_RECIPES if "-" not in recipe] + ["t5-untied", "gemma4_text-experts"],
)
def test_its_model_takes_the_per_rank_files(recipe, hf_folder, tmp_path):
    model = eager(source := hf_folder(recipe))
    tp = 1 if recipe in ("olmoe", "minimax_m2", "deepseek_v4") else 2
    experts = {"grouped_gemm": True, "etp": 1} if reloom.open(source).architecture.experts else {}
    reloom.convert(source, tmp_path / "described", "megatron", tp=tp, **experts)
    reloom.convert(source, tmp_path / "ranks", "megatron-legacy", tp=tp, **experts)
    outputs = judged(recipe, tmp_path / "described", model, tp, rank_files=tmp_path / "ranks")
    assert error(f"{recipe} per rank", outputs, model) < TOLERANCE


def test_kimi_computes_what_deepseek_does_with_its_yarn(tmp_path):
    model = loaded(saved(tmp_path / "deepseek", "deepseek_v3", rope_scaling=KIMI_YARN))
    reloom.convert(saved(tmp_path / "kimi", "kimi_k2"), tmp_path / "out", "megatron")
    inputs = inputs_for(model.config)
    assert error("kimi_k2", bridge_outputs(tmp_path / "out", inputs, tp=2), model) < TOLERANCE
    assert error("control", bridge_outputs(tmp_path / "out", inputs, beta_fast=32.0), model) > 10 * TOLERANCE


def test_what_bridge_saved_of_kimi_k25_is_the_same_model(hf_folder, tmp_path):
    reloom.convert(source := hf_folder("kimi_k25"), published := tmp_path / "published")
    with editing_json(published / "config.json") as config:
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        config["text_config"]["num_nextn_predict_layers"] = 0
    report = reloom.convert(imported(published, "kimi_k25"), tmp_path / "back")
    assert [warning for warning in report.warnings if "Megatron lacks" in warning] == []
    torch.testing.assert_close(first_output(eager(tmp_path / "back")), first_output(eager(source)))


def test_what_bridge_saved_of_inkling_is_the_same_model(hf_folder, tmp_path):
    run = imported(as_published(source := hf_folder("inkling2")), "inkling2")
    report = reloom.convert(run, tmp_path / "back")
    assert [warning for warning in report.warnings if "Megatron lacks" in warning] == []
    torch.testing.assert_close(first_output(eager(tmp_path / "back")), first_output(eager(source)))


@pytest.mark.parametrize(
    ("recipe", "first", "second"),
    [
        ("inkling2", "attn_res.attn_queries.1", "attn_res.attn_queries.3"),
        ("glm5_next", "layers.2.self_attn.f_b_proj.weight", "layers.2.self_attn.g_b_proj.weight"),
        ("glm5_next", "1.self_attn.indexer.index_kpool_compress_gate", "1.self_attn.indexer.wk.weight"),
    ],
)
def test_control_two_tensors_of_one_shape_are_told_apart(recipe, first, second, hf_folder, tmp_path):
    model = eager(source := hf_folder(recipe))
    with editing_tensors(source) as tensors:
        first, second = (next(name for name in tensors if name.endswith(end)) for end in (first, second))
        tensors[first], tensors[second] = tensors[second], tensors[first]
    reloom.convert(source, tmp_path / "out", "megatron")
    assert error("control", judged(recipe, tmp_path / "out", model), model) > 100 * TOLERANCE


def test_control_kimis_tower_is_compared(hf_folder, tmp_path):
    model = eager(source := hf_folder("kimi_k25"))
    with editing_tensors(source) as tensors:
        name = "vision_tower.encoder.blocks.1.wqkv.weight"
        tensors[name] = tensors[name][[1, 0, *range(2, 48)]]
    reloom.convert(source, tmp_path / "out", "megatron")
    with pytest.raises(MegatronError, match=f"{name} has other values"):
        judged("kimi_k25", tmp_path / "out", model)


def imported(source, recipe, **options):
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(101)}, unk_token="w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="w2"
    )
    tokenizer.save_pretrained(source)
    bridge_imports(source, source.with_name("run"), release=release_for(recipe), **options)
    return source.with_name("run")


@pytest.mark.parametrize(
    "recipe",
    [
        *(
            "qwen3_5_text",
            "nemotron_h",
            "olmoe",
            "minimax_m2",
            "gemma2",
            "qwen3_vl",
            "qwen3_vl_moe",
            "qwen3_5",
        ),
        *("exaone4", "ernie4_5_moe", "falcon_h1", "beam", "muse_spark", "qwen4_exp_text", "qwen4_exp"),
        "glm5_next",
    ],
)
def test_what_bridge_saved_is_the_same_model(recipe, hf_folder, tmp_path):
    source = hf_folder(recipe)
    report = reloom.convert(imported(source, recipe), tmp_path / "back")
    assert [warning for warning in report.warnings if "Megatron lacks" in warning] == []
    torch.testing.assert_close(first_output(eager(tmp_path / "back")), first_output(eager(source)))


def test_a_prediction_layer_is_where_bridge_puts_it(hf_folder, tmp_path):
    source = with_prediction_layer(hf_folder("qwen3_5_moe"))
    reloom.convert(source, tmp_path / "out", "megatron")
    assert reloom.diff(imported(source, "qwen3_5_moe"), tmp_path / "out").equal
    model = eager(source)
    assert error("with a prediction layer", judged("qwen3_5_moe", tmp_path / "out", model), model) < TOLERANCE


_MIMO_CONFIG = """from transformers import Qwen2Config

class MiMoConfig(Qwen2Config):
    model_type = "mimo"
"""


def as_published(source):
    """With the keys that Bridge reads, where transformers saves others or has no class."""
    reloom.convert(source, published := source.with_name("published"))
    (published / "reloom.json").unlink()
    with editing_json(published / "config.json") as config:
        if source.name == "mimo":
            (published / "configuration_mimo.py").write_text(_MIMO_CONFIG)
            config["auto_map"] = {"AutoConfig": "configuration_mimo.MiMoConfig"}
        if source.name == "mimo_v2_flash":  # Bridge counts the query itself, and transformers does not
            config["sliding_window_size"] += 1
        if source.name == "bailing_moe_v2":  # Bridge builds one, whatever the config says
            assert config["num_shared_experts"] == 1
    return published


@pytest.mark.parametrize("recipe", ["exaone_moe", "mimo", "mimo_v2_flash", "bailing_moe_v2", "deepseek_v4"])
def test_a_prediction_layer_computes_what_it_does_in_bridges_own_import(recipe, tmp_path):
    settings = {"n_shared_experts": 1} if recipe == "bailing_moe_v2" else {}
    model = eager(saved(tmp_path / "plain", AS_ANOTHER.get(recipe, [recipe])[0], **settings))
    source = with_prediction_layer(saved(tmp_path / recipe, recipe, **settings))
    tp = 1 if recipe == "deepseek_v4" else 2
    reloom.convert(source, tmp_path / "out", "megatron", for_="bridge", tp=tp)
    run = imported(as_published(source), recipe)
    ours, theirs = judged(recipe, tmp_path / "out", model, tp=tp), judged(recipe, run, model)
    assert error(recipe, ours, model) < TOLERANCE
    assert (ours["mtp_logits"][..., :101] - theirs["mtp_logits"][..., :101]).abs().max() < TOLERANCE
    report = reloom.convert(run, tmp_path / "back", set={"model_type": recipe})
    assert [warning for warning in report.warnings if "Megatron lacks" in warning] == []
    assert reloom.diff(tmp_path / "back", source).equal


def test_nemotrons_prediction_layer_is_where_bridge_puts_it(hf_folder, tmp_path):
    source = with_prediction_layer(hf_folder("nemotron_h-latent"))
    reloom.convert(source, tmp_path / "out", "megatron", for_="bridge", tp=2)
    assert reloom.diff(imported(source, "nemotron_h"), source).equal
    model = eager(source)
    assert error("nemotron_h", judged("nemotron_h", tmp_path / "out", model, tp=2), model) < TOLERANCE


def test_bridges_value_head_takes_a_classifier(tmp_path):
    source = saved(tmp_path / "hf", "llama-tied", "LlamaForSequenceClassification", num_labels=3)
    reloom.convert(source, tmp_path / "out", "megatron", for_="bridge", tp=2)
    values = judged("llama", tmp_path / "out", model := loaded(source), tp=2, labels=3)["logits"]
    assert (values[:, -1] - first_output(model)).abs().max() < TOLERANCE


def test_control_bridge_cannot_load_its_own_falcon_on_two_ranks(tmp_path):
    """Which is why only its per-rank files are judged there."""
    model = eager(source := saved(tmp_path / "hf", "falcon_h1", vocab_size=102))
    with pytest.raises(MegatronError, match="Duplicate ShardedObject keys"):
        judged("falcon_h1", imported(source, "falcon_h1"), model, tp=2)


@pytest.mark.parametrize("recipe", ["gemma4_text", "gemma4_text-experts", "gemma4", "minimax_m3_vl"])
def test_what_bridge_saved_in_bfloat16_is_the_rounded_model(recipe, tmp_path):
    source = saved(tmp_path / "hf", recipe, **in_text(recipe, vocab_size=128))  # Bridge does not pad that.
    reloom.convert(source, tmp_path / "rounded", dtype="bf16")
    with editing_tensors(source) as tensors:  # Bridge wants the norms that transformers ignores
        for name in [name for name in tensors if re.search(r"layers\.[45]\.self_attn\.q_norm", name)]:
            tensors.setdefault(name.replace("q_norm", "k_norm"), torch.ones_like(tensors[name]))
    source = as_published(source) if recipe == "minimax_m3_vl" else source
    report = reloom.convert(
        imported(source, recipe), tmp_path / "back", dtype="bf16", accept=["framework-gap"]
    )
    assert [warning for warning in report.warnings if "Megatron lacks" in warning] == []
    assert reloom.diff(tmp_path / "back", tmp_path / "rounded").equal


def test_deepseek_v4_with_enough_tokens_for_its_longest_summaries(hf_folder, tmp_path):
    model = eager(source := hf_folder("deepseek_v4"))
    reloom.convert(source, tmp_path / "out", "megatron", ep=2)
    tokens = torch.randint(3, 101, (1, 140), generator=torch.Generator().manual_seed(4))
    got = bridge_outputs(tmp_path / "out", {"input_ids": tokens}, ep=2)["logits"]
    assert (got[..., :101] - model(tokens).logits).abs().max() < TOLERANCE


def test_control_bridge_runs_no_index_of_minimax_m3(tmp_path):
    recipe = "minimax_m3_vl"
    source = saved(tmp_path / "hf", recipe, **in_text(recipe, index_block_size=2, index_topk_blocks=2))
    with pytest.raises(reloom.ReloomError, match="framework-gap"):
        reloom.convert(source, tmp_path / "out", "megatron")
    reloom.convert(source, tmp_path / "out", "megatron", accept=["framework-gap"])
    assert error(recipe, judged(recipe, tmp_path / "out", model := eager(source)), model) > 100 * TOLERANCE
    (tmp_path / "out/reloom.json").unlink()
    assert reloom.diff(source, tmp_path / "out").equal


def test_control_muse_sparks_gates_and_gains_are_told_apart(hf_folder, tmp_path):
    model = eager(source := hf_folder("muse_spark"))
    with editing_tensors(source) as tensors:
        layer = "model.language_model.layers.2.post_feedforward_"
        gate, gain = f"{layer}residual_gate.gate", f"{layer}layernorm.weight"
        tensors[gate], tensors[gain] = tensors[gain], tensors[gate]
    reloom.convert(source, tmp_path / "out", "megatron")
    assert error("control", judged("muse_spark", tmp_path / "out", model), model) > 100 * TOLERANCE


def test_bridges_import_of_muse_sparks_language_model_takes_the_towers_from_the_base(hf_folder, tmp_path):
    run = imported(source := hf_folder("muse_spark"), "muse_spark", text_only=True)
    with pytest.raises(reloom.ReloomError, match="--base"):
        reloom.convert(run, tmp_path / "back")
    reloom.convert(run, tmp_path / "back", base=source)
    torch.testing.assert_close(first_output(eager(tmp_path / "back")), first_output(eager(source)))


def test_control_qwen4s_index_and_ngram_tables_take_part(hf_folder, tmp_path):
    model = eager(source := hf_folder("qwen4_exp_text"))
    reloom.convert(source, tmp_path / "all", "megatron", set={"indexer_budget": 64})
    with editing_tensors(source) as tensors:
        first, second = (next(n for n in sorted(tensors) if f"shard_{part}." in n) for part in (2, 3))
        tensors[first], tensors[second] = tensors[second], tensors[first]
    reloom.convert(source, tmp_path / "swapped", "megatron")
    for fault in ("all", "swapped"):
        assert error(fault, judged("qwen4_exp_text", tmp_path / fault, model), model) > 100 * TOLERANCE
