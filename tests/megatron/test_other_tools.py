"""Runs as forks, converters and mishaps leave them, and outputs for other tools than Megatron-LM."""

import json
import re
import shutil

import pytest
import torch
import yaml

import reloom
from tests.differences import differs
from tests.files import config_of, editing_json, tensors_in
from tests.megatron.runs import (
    assert_holds,
    edit_files,
    editing_file,
    golden,
    load_golden_file,
    rank_files,
    set_args,
    written,
)
from tests.megatron.test_reading import BRIDGE_MODEL, bridge_run, refused
from tests.models import LLAMA3, first_output, loaded, saved


def edited_golden(name, tmp_path, change):
    run = shutil.copytree(golden(name), tmp_path / "run")
    for file in [*rank_files(run), *run.glob("*/common.pt")]:
        change(content := load_golden_file(file))
        torch.save(content, file)
    return run


def test_ms_swifts_rope_scaling_is_followed(hf_folder, tmp_path):
    rope = LLAMA3 | {"original_max_position_embeddings": 16}
    set_args(run := written(hf_folder("llama-tied")), rope_scaling=rope)
    reloom.convert(run, tmp_path / "out")
    wanted = first_output(loaded(saved(tmp_path / "right", "llama-tied", rope_scaling=rope)))
    assert torch.equal(first_output(loaded(tmp_path / "out")), wanted)


def test_a_forks_rope_theta_is_named_and_the_advice_works(hf_folder, tmp_path):
    set_args(run := written(hf_folder("llama-tied")), rope_theta=70000)
    refused(run, "rope_theta = 70000 beside rotary_base = 5000.* --set rope_theta=70000")
    assert reloom.convert(run, tmp_path / "out", set={"rope_theta": 70000}).config["rope_theta"] == 70000


def test_an_unknown_setting_is_named_and_training_options_stay_quiet(hf_folder, tmp_path):
    quiet = {
        "lora_rank": 8,
        "wandb_tag": "a",
        "moe_router_lr": 0.1,
        "dataset_num_proc": 4,
        "use_alibi": False,
    }
    set_args(run := written(hf_folder("llama-tied")), scale_emb=12, use_our_trick=True, **quiet)
    assert differs(run, "fork-setting").count(": scale_emb, use_our_trick.") == 1
    assert reloom.convert(run, tmp_path / "out", accept=["fork-setting"]).accepted == ["fork-setting"]


@pytest.mark.parametrize(("later", "length"), [({}, 64), ({"cache_mla_latents": False}, 4096)])
def test_latent_yarn_of_releases_before_0_14(later, length, hf_folder):
    set_args(run := written(hf_folder("deepseek_v3")), seed=1234, **later)
    assert reloom.open(run).architecture.rope_scaling["original_max_position_embeddings"] == length


def test_args_that_describe_no_model_need_a_config(hf_folder):
    def as_ms_swift_4(content):
        vars(content["args"]).clear()
        vars(content["args"]).update(tensor_model_parallel_size=2, lr=1e-5, mtp_num_layers=None)

    edit_files(run := written(source := hf_folder("qwen3"), tp=2), as_ms_swift_4)
    refused(run, "--config")
    assert_holds(run, source, config=source)


def test_bridges_nested_settings_and_its_layer_spec(hf_folder):
    source, outer = (
        hf_folder("llama-tied"),
        ("seq_length", "rotary_base", "position_embedding_type", "vocab_size"),
    )
    model = {key: BRIDGE_MODEL[key] for key in outer} | {"_target_": "m.BridgeGPTModelConfig"}
    model["transformer"] = {key: value for key, value in BRIDGE_MODEL.items() if key not in outer} | {
        "activation_func": "silu"
    }
    file = (run := bridge_run(source)) / "release" / "run_config.yaml"
    file.write_text(yaml.dump({"model": model}))
    assert assert_holds(run, source, config=source).warnings == []
    file.write_text(
        yaml.dump({"model": model | {"transformer_layer_spec": {"_target_": "our.sandwich_spec"}}})
    )
    refused(run, "sandwich_spec")


def test_a_published_config_with_prediction_layers_that_the_run_lacks(hf_folder):
    run = written(source := hf_folder("glm4_moe"), "megatron")
    with editing_json(source / "config.json") as config:
        config["num_nextn_predict_layers"] = 1
    report = assert_holds(run, source, config=source)
    assert report.config["num_nextn_predict_layers"] == 0 and "but the run has 0" in report.warnings[-1]


@pytest.mark.parametrize("tp", [1, 2])
def test_a_critic_becomes_a_classifier(tp, hf_folder, tmp_path):
    head = torch.randn(1, 24)
    run = written(source := hf_folder("qwen3"), tp=tp)
    edit_files(run, lambda content: content["model"].update({"output_layer.weight": head}))
    reloom.convert(run, tmp_path / "out", check=True, set={"pad_token_id": 0})
    wanted = first_output(loaded(source).model)[:, -1] @ head.T
    assert torch.allclose(first_output(loaded(tmp_path / "out")), wanted, atol=1e-6)
    assert reloom.convert(run, tmp_path / "bare", drop=["output_layer.*"]).config["architectures"] == [
        "Qwen3Model"
    ]


def test_transformer_engines_whole_layer_before_megatron_core(tmp_path):
    names = {
        "input_norm.": "self_attention.layernorm_qkv.layer_norm_",
        "query_key_value.": "layernorm_qkv.",
        "self_attention.dense.": "self_attention.proj.",
        "post_attention_norm.": "layernorm_mlp.layer_norm_",
        "mlp.dense_h_to_4h.": "layernorm_mlp.fc1_",
        "mlp.dense_4h_to_h.": "layernorm_mlp.fc2_",
    }

    def rename(content):
        model = content["model"]["language_model"]
        for old, new in names.items():
            model["encoder"] = {name.replace(old, new): tensor for name, tensor in model["encoder"].items()}

    assert reloom.diff(edited_golden("gpt2-precore-tp2", tmp_path, rename), golden("gpt2-precore-tp2")).equal


def test_a_rank_file_outside_its_folder_and_the_advice(hf_folder, tmp_path):
    [file] = rank_files(written(source := hf_folder("qwen2")))
    (tmp_path / "download" / "mp_rank_00").mkdir(parents=True)
    refused(lone := file.rename(tmp_path / file.name), "belongs at mp_rank_00/", from_="megatron-legacy")
    assert_holds(lone.rename(tmp_path / "download" / "mp_rank_00" / file.name), source)


def swap(run, one, other):
    one, other = (next(run.glob(f"*/mp_rank_{name}")) for name in (one, other))
    one.rename(spare := one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


@pytest.mark.parametrize("other", ["01_000_000", "00_001_000", "00_000_001"])
def test_swapped_folders_that_reloom_wrote(other, hf_folder):
    swap(run := written(hf_folder("mixtral"), tp=2, pp=2, ep=2), "00_000_000", other)
    refused(run, f"whose folder is mp_rank_{other}")


@pytest.mark.parametrize(
    ("case", "one", "other"),
    [
        ("llama-legacy-tp2", "00", "01"),
        ("llama-legacy-pp2-vpp2", "00_000", "00_001"),
        ("mixtral-legacy-ep2", "00_000", "00_001"),
    ],
)
def test_swapped_folders_that_megatron_wrote(case, one, other, tmp_path):
    swap(run := shutil.copytree(golden(case), tmp_path / "run"), one, other)
    refused(run, "folders were swapped")


def test_one_rank_copied_over_another(tmp_path):
    shutil.copyfile(*rank_files(run := shutil.copytree(golden("llama-legacy-tp2"), tmp_path / "run")))
    refused(run, "mp_rank_01.* is a copy of .*mp_rank_00")


def test_a_converter_that_stores_one_ranks_args_in_every_file(hf_folder):
    set_args(run := written(source := hf_folder("mixtral"), tp=2, pp=2, ep=2), rank=0)
    assert not [warning for warning in assert_holds(run, source).warnings if "copy" in warning]


def test_a_stage_from_a_run_with_another_rope(hf_folder):
    with editing_file(rank_files(run := written(hf_folder("qwen2"), pp=2))[1]) as content:
        content["args"].rotary_base = 7
    refused(run, "its rotary_base is 7, not 5000")


@pytest.fixture
def with_added_tokens(tmp_path):
    """A run of 104 tokens that does not record their number, and the base model of 101."""
    run = written(saved(tmp_path / "tuned", "qwen2", vocab_size=104), pad_vocab_multiple=16)
    set_args(run, tokenizer_type="HuggingFaceTokenizer", vocab_size=None)
    return run, saved(tmp_path / "base", "qwen2")


@pytest.mark.parametrize("witness", ["tokenizer", "special token", "record"])
def test_the_rows_of_added_tokens_are_kept(witness, with_added_tokens, tmp_path):
    run, base = with_added_tokens
    if witness == "tokenizer":
        (run / "tokenizer.json").write_text(json.dumps({"added_tokens": [{"id": 103}]}))
    elif witness == "record":
        set_args(run, tokenizer_type="TikTokenizer", vocab_size=104)
    else:
        with editing_json(base / "config.json") as config:
            config["eos_token_id"] = [2, 103]
    assert "104" in " ".join(assert_holds(run, tmp_path / "tuned", config=base).warnings)


def test_more_rows_than_padding_explains_are_kept(with_added_tokens, tmp_path):
    run, _ = with_added_tokens
    report = reloom.convert(run, tmp_path / "out", config=saved(tmp_path / "smaller", "qwen2", vocab_size=96))
    assert report.config["vocab_size"] == 112


def test_a_size_that_cuts_a_used_row_is_refused_and_the_advice_works(with_added_tokens, tmp_path):
    run, _ = with_added_tokens
    (run / "added_tokens.json").write_text(json.dumps({"<tool>": 103}))
    refused(run, "--set vocab_size=104", set={"vocab_size": 101})
    assert_holds(run, tmp_path / "tuned", set={"vocab_size": 104})


@pytest.mark.parametrize(
    ("args", "size", "is_told"),
    [
        ({"curr_iteration": 2}, 104, False),
        ({}, 103, True),
        ({"curr_iteration": 2, "null_tokenizer_eod_id": None}, 103, False),
    ],
)
def test_the_null_tokenizers_end_of_document(args, size, is_told, tmp_path):
    run = edited_golden("llama-legacy-tp2", tmp_path, lambda content: vars(content["args"]).update(args))
    report = reloom.convert(run, tmp_path / "out")
    assert (len(tensors_in(tmp_path / "out")["lm_head.weight"]), "NullTok" in str(report.dropped)) == (
        size,
        is_told,
    )


@pytest.mark.parametrize(
    ("recipe", "settings", "flags"),
    [
        ("qwen2", {}, "--attention-dropout 0.0 --hidden-dropout 0.0"),
        (
            "gpt2",
            {"attn_pdrop": 0.2, "resid_pdrop": 0.3, "embd_pdrop": 0.3},
            "--attention-dropout 0.2 --hidden-dropout 0.3",
        ),
        (
            "mixtral",
            {"router_aux_loss_coef": 0.02, "router_jitter_noise": 0.1},
            "--moe-aux-loss-coeff 0.02 --moe-input-jitter-eps 0.1",
        ),
    ],
)
def test_what_changes_training_goes_both_ways(recipe, settings, flags, tmp_path):
    assert (
        flags
        in reloom.convert(
            saved(tmp_path / "hf", recipe, **settings), tmp_path / "run", "megatron"
        ).load_command
    )
    (tmp_path / "run" / "reloom.json").unlink()
    config = reloom.open(tmp_path / "run").hf_config()
    assert all(config[key] == value for key, value in settings.items() if key != "embd_pdrop")


def test_sequential_experts_in_rank_files_say_so(hf_folder, tmp_path):
    source = hf_folder("mixtral")
    assert "--no-moe-grouped-gemm" in reloom.convert(source, tmp_path / "a", "megatron-legacy").load_flags
    assert (
        "--moe-grouped-gemm"
        in reloom.convert(source, tmp_path / "b", "megatron-legacy", grouped_gemm=True).load_flags
    )


def test_a_prediction_layer_has_the_names_of_old_and_new_releases(tmp_path):
    reloom.convert(golden("deepseekv3-dist-mtp"), tmp_path / "run", "megatron-legacy", check=True)
    names = load_golden_file(rank_files(tmp_path / "run")[0])["model"]
    assert {
        f"mtp.layers.0.{inner}.mlp.router.weight" for inner in ("transformer_layer", "mtp_model_layer")
    } <= set(names)


@pytest.mark.parametrize(
    ("consumer", "tracked"), [("ms-swift", "1"), ("bridge", "0"), ("slime", "release"), ("verl", "release")]
)
def test_each_consumer_gets_what_it_expects(consumer, tracked, hf_folder):
    run = written(source := hf_folder("mixtral"), "megatron", for_=consumer)
    assert (run / "latest_checkpointed_iteration.txt").read_text() == tracked
    assert bool(re.search(rb"decoder\.layers\.3\.", next(run.glob("*/.metadata")).read_bytes())) == (
        consumer == "slime"
    )
    assert bool(list(run.glob("*/run_config.yaml"))) == (consumer == "bridge")
    assert_holds(run, source)


def test_the_keys_that_serving_engines_read_survive(hf_folder, tmp_path):
    reloom.convert(written(hf_folder("deepseek_v3")), tmp_path / "out")
    config = config_of(tmp_path / "out")
    assert (config["scoring_func"], config["topk_method"], config["moe_layer_freq"]) == (
        "sigmoid",
        "noaux_tc",
        1,
    )
    assert config["rope_scaling"]["type"] == "yarn"
