"""Forms that no golden case shows, made by hand from the format's description, and runs that are not whole."""

import shutil
import sys
import types

import pytest
import torch
import yaml

import reloom
from tests.files import config_of, tensors_in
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
from tests.models import first_output, loaded


def refused(run, cause, **options):
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(run, run.with_name("refused"), **options)
    assert not run.with_name("refused").exists()


@pytest.mark.parametrize(
    ("name", "inside"),
    [
        ("llama-dist-tp2-pp2", "iter_*"),
        ("llama-dist-tp2-pp2", "iter_*/.metadata"),
        ("llama-dist-tp2-pp2", "latest_*"),
        ("llama-legacy-tp2", "iter_*/mp_rank_01"),
        ("llama-legacy-tp2", "iter_*/mp_rank_01/*.pt"),
    ],
)
def test_any_path_inside_a_run_stands_for_it(name, inside):
    assert reloom.open(next(golden(name).glob(inside))).tensors == reloom.open(golden(name)).tensors


def test_special_tokens_are_not_invented(tmp_path):
    [*_, warning] = reloom.convert(golden("llama-legacy-tp2"), tmp_path / "unset").warnings
    assert "--set eos_token_id=N" in warning and config_of(tmp_path / "unset")["eos_token_id"] is None
    assert (
        warning
        not in reloom.convert(golden("llama-legacy-tp2"), tmp_path / "set", set={"eos_token_id": 7}).warnings
    )


@pytest.mark.parametrize(("version", "order"), [(None, (1, 0, 2)), (1.0, (0, 2, 1)), (2.0, (0, 1, 2))])
def test_each_checkpoint_version_has_its_own_row_order(version, order, tmp_path):
    run = shutil.copytree(golden("gpt2-precore-tp2"), tmp_path / "run")
    reloom.convert(run, tmp_path / "hf")
    for file in rank_files(run):
        saved = load_golden_file(file)
        layers, heads = saved["model"]["language_model"]["encoder"], saved["args"].num_attention_heads // 2
        for name, tensor in list(layers.items()):
            if "query_key_value" in name and tensor is not None:
                by_head = tensor.reshape(heads, 3, len(tensor) // (3 * heads), -1)
                layers[name] = by_head.permute(*order, 3).reshape(tensor.shape)
        saved["checkpoint_version"] = version
        torch.save({key: value for key, value in saved.items() if value is not None}, file)
    assert "--set vocab_size=N" in assert_holds(run, tmp_path / "hf").warnings[0]


def test_the_older_grouped_experts(hf_folder):
    def group(saved):
        for layer in range(4):
            prefix, state = f"decoder.layers.{layer}.mlp.experts.", saved["model"]
            for number, shape in ((1, (24, -1)), (2, (-1, 24))):
                each = [state.pop(f"{prefix}local_experts.{n}.linear_fc{number}.weight").T for n in range(6)]
                state[f"{prefix}weight{number}"] = torch.stack(each).reshape(shape)

    source = hf_folder("mixtral")
    edit_files(run := written(source, tp=2, ep=2), group)
    assert_holds(run, source)


def test_prediction_layers_under_their_later_name_and_dropped(tmp_path):
    def rename(saved):
        saved["model"] = {
            k.replace("transformer_layer", "mtp_model_layer"): t for k, t in saved["model"].items()
        }

    reloom.convert(golden("deepseekv3-dist-mtp"), source := tmp_path / "hf")
    edit_files(run := written(source, tp=2, pp=2), rename)
    assert_holds(run, source)
    report = reloom.convert(run, tmp_path / "without", drop=["mtp.*"])
    assert report.dropped["mtp.layers.0.eh_proj.weight"] == "--drop mtp.*"
    assert not config_of(tmp_path / "without")["num_nextn_predict_layers"]


@pytest.mark.parametrize("flag", ["layernorm_zero_centered_gamma", "apply_layernorm_1p"])
def test_zero_centred_norms(flag, hf_folder, tmp_path):
    source = hf_folder("gpt2")
    set_args(run := written(source), **{flag: True})
    assert "one added" in reloom.convert(run, tmp_path / "hf").changes[0]
    before, after = tensors_in(source), tensors_in(tmp_path / "hf")
    for name, tensor in before.items():
        assert torch.equal(after[name], tensor + (".ln_" in name and name.endswith("weight"))), name
    assert "--apply-layernorm-1p" in reloom.convert(run, tmp_path / "again", "megatron").load_flags
    torch.testing.assert_close(tensors_in(convert_to_hf(tmp_path / "again")), after, rtol=0, atol=3e-7)


def convert_to_hf(run):
    reloom.convert(run, run.with_suffix(".hf"))
    return run.with_suffix(".hf")


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_without_args_the_config_must_be_given(to, hf_folder):
    source = hf_folder("qwen3_moe")
    edit_files(run := written(source, to, tp=2, ep=2), lambda saved: saved.pop("args"))
    refused(run, "--config")
    assert_holds(run, source, config=source)


BRIDGE_MODEL = {
    "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
    "num_layers": 4,
    "hidden_size": 24,
    "ffn_hidden_size": 40,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 8,
    "seq_length": 64,
    "vocab_size": 101,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-4,
    "add_bias_linear": False,
    "gated_linear_unit": True,
    "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
    "position_embedding_type": "rope",
    "rotary_base": 5000,
    "share_embeddings_and_output_weights": True,
    "params_dtype": {"_call_": False, "_target_": "torch.float32"},
}


def bridge_run(source, **changes):
    edit_files(run := written(source, "megatron"), lambda saved: saved.pop("args"))
    (run / "release" / "run_config.yaml").write_text(yaml.dump({"model": BRIDGE_MODEL | changes}))
    return run


def test_megatron_bridge_run_config(hf_folder, tmp_path):
    source = hf_folder("llama-tied")
    run = bridge_run(source)
    (run / "release" / "tokenizer").mkdir()
    (run / "release" / "tokenizer" / "tokenizer.json").write_text("{}")
    [warning] = assert_holds(run, source).warnings
    assert "seq_length, 64" in warning
    assert torch.equal(first_output(loaded(tmp_path / "back")), first_output(loaded(source)))
    assert (tmp_path / "back" / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"_target_": "megatron.bridge.models.gemma.Step35ModelProvider"}, "Step35ModelProvider"),
        ({"activation_func": {"_target_": "torch._C._nn.gelu"}}, "gelu in a gated MLP"),
    ],
)
def test_a_bridge_run_that_computes_something_else_is_refused(changes, cause, hf_folder):
    refused(bridge_run(hf_folder("llama-tied"), **changes), cause)


def test_an_instance_of_a_class_that_is_not_installed(hf_folder, monkeypatch):
    source, module = hf_folder("qwen2"), types.ModuleType("our_trainer")
    module.Schedule = type("Schedule", (), {"__module__": "our_trainer"})
    run = written(source)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "our_trainer", module)
        edit_files(run, lambda saved: saved.update(schedule=module.Schedule()))
    assert "schedule" in assert_holds(run, source).dropped


def test_a_model_that_transformers_lacks_still_reshards(hf_folder, tmp_path):
    set_args(run := written(hf_folder("qwen2"), tp=2), rotary_percent=0.7)
    refused(run, "rotary_fraction is 0.7")
    assert "0.7" in reloom.convert(run, tmp_path / "resharded", "megatron", pp=2).load_flags


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"moe_mlp_glu_interleave_size": 4}, "moe_mlp_glu_interleave_size is 4"),
        ({"rotary_interleaved": True}, "rope_interleaved"),
        ({"softmax_scale": 0.5}, "softmax_scale"),
        ({"window_size": (4, 4)}, "window_size"),
        ({"moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn"),
        ({"moe_router_topk_scaling_factor": 2.0}, "router_scale is 2.0"),
        ({"num_layers": 5}, r"lacks .*decoder\.layers\.4"),
        ({"num_layers": 3}, r"No rule places .*decoder\.layers\.3"),
        ({"hidden_size": 32}, "the settings imply"),
    ],
)
def test_args_that_reloom_cannot_honour_are_refused(args, cause, hf_folder):
    set_args(run := written(hf_folder("mixtral"), "megatron"), **args)
    refused(run, cause)


def test_plain_rope_with_a_scaled_softmax_is_refused(hf_folder):
    set_args(run := written(hf_folder("deepseek_v3"), "megatron"), rope_type="rope")
    refused(run, "scales the softmax")


@pytest.mark.parametrize("rank", ["00_000_000", "01_001_001"])
def test_a_missing_rank_is_refused(rank, hf_folder):
    run = written(hf_folder("mixtral"), tp=2, pp=2, ep=2)
    shutil.rmtree(run / "release" / f"mp_rank_{rank}")
    refused(run, f"lacks mp_rank_{rank}")


def test_a_rank_of_another_run_is_refused(hf_folder):
    run = written(hf_folder("qwen2"), tp=2)
    with editing_file(rank_files(run)[1]) as saved:
        saved["iteration"] = 7
    refused(run, "mp_rank_01.* another iteration")
    shutil.copytree(run / "release" / "mp_rank_00", run / "release" / "mp_rank_02")
    refused(run, "mp_rank_02 must be from another run")


def test_a_tensor_missing_from_one_rank_is_refused(hf_folder):
    run = written(hf_folder("qwen2"), tp=2)
    with editing_file(rank_files(run)[1]) as saved:
        del saved["model"]["decoder.layers.2.mlp.linear_fc2.weight"]
    refused(run, "in only 1 of its 2 ranks")


def test_a_tensor_that_no_rule_knows_is_refused_until_dropped(hf_folder):
    source = hf_folder("qwen2")
    edit_files(
        run := written(source), lambda saved: saved["model"].update({"value_head.weight": torch.ones(3)})
    )
    refused(run, r"value_head\.weight")
    assert assert_holds(run, source, drop=["value_head.*"]).dropped["value_head.weight"]


def test_tied_embeddings_that_drifted_apart_are_refused(hf_folder):
    run = written(hf_folder("llama-tied"), pp=2)
    with editing_file(rank_files(run)[1]) as saved:
        saved["model"]["output_layer.weight"][5, 3] += 1
    refused(run, r"output_layer\.weight should be a copy")


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("__1_0.distcp", r"__1_0\.distcp is missing"),
        (".metadata", "Its name is hidden"),
        ("metadata.json", "did not finish"),
    ],
)
def test_a_missing_file_of_torch_dist_is_refused(file, cause, hf_folder):
    run = written(hf_folder("qwen2"), "megatron", max_shard_size="40kB")
    (run / "release" / file).unlink()
    refused(run, cause)


@pytest.mark.parametrize(("to", "file"), [("megatron", "*.distcp"), ("megatron-legacy", "*/*.pt")])
def test_a_short_file_is_refused(to, file, hf_folder):
    run = written(hf_folder("qwen2"), to)
    short = next(run.glob(f"release/{file}"))
    short.write_bytes(short.read_bytes()[:20_000])
    refused(run, f"{short.name} is cut short")


def test_a_tracker_that_names_a_missing_iteration_is_refused(hf_folder):
    run = written(hf_folder("qwen2"))
    (run / "latest_checkpointed_iteration.txt").write_text("500")
    refused(run, "iter_0000500, which is missing")
