import shlex

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reloom
from tests.files import config_of, editing_json, editing_tensors, tensors_in
from tests.megatron.runs import DECODERS, FORMATS, assert_holds, rank_state, written
from tests.models import LLAMA3, saved


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("recipe", [*DECODERS, "megatron-bert"])
def test_the_checkpoint_alone_gives_the_model_back(recipe, to, hf_folder):
    source = hf_folder(recipe)
    assert_holds(written(source, to, tp=2, pp=2, accept=["stock-builder"]), source)


def test_a_chain_of_reshardings_keeps_every_bit(hf_folder, tmp_path):
    source = run = hf_folder("mixtral")
    steps = [
        ("megatron-legacy", {"tp": 4, "ep": 3, "etp": 2, "stage_layers": [1, 3]}),
        ("megatron", {"tp": 2, "ep": 2, "etp": 4, "max_shard_size": "30kB"}),
        ("megatron-legacy", {"pp": 2, "vpp": 2, "ep": 2, "grouped_gemm": True}),
        ("megatron-legacy", {"tp": 2, "impl": "local", "pad_vocab_multiple": 7}),
    ]
    for number, (to, options) in enumerate(steps):
        reloom.convert(run, run := tmp_path / str(number), to, **options)
    assert assert_holds(run, source).changes == []
    assert config_of(tmp_path / "back")["eos_token_id"] == 2


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_loads_the_distributed_checkpoint(hf_folder):
    source = hf_folder("llama")
    key, original = "decoder.layers.mlp.linear_fc1.weight", tensors_in(source)
    state = {key: torch.empty(12, 80, 24)}
    dcp.load(state, checkpoint_id=written(source, "megatron", tp=2) / "release", no_dist=True)
    wanted = torch.cat([original[f"model.layers.11.mlp.{part}_proj.weight"] for part in ("gate", "up")])
    assert torch.equal(state[key][11], wanted)


@pytest.mark.parametrize("recipe", ["llama-tied", "qwen3"])
def test_the_vocabulary_is_padded_with_zeros(recipe, hf_folder):
    source = hf_folder(recipe)
    run = written(source, tp=2)
    words = torch.cat([rank_state(run, rank)["embedding.word_embeddings.weight"] for rank in ("00", "01")])
    assert len(words) == 256 and not words[101:].any()
    assert "vocabulary padding" in assert_holds(run, source).dropped.values()


def test_latent_attention_under_transformer_engine(hf_folder):
    source = hf_folder("deepseek_v3")
    original, run = tensors_in(source), written(source, tp=2)
    for rank in ("00", "01"):
        state = rank_state(run, rank)
        for megatron, hf in {
            "input_layernorm.weight": "input_layernorm",
            "self_attention.linear_q_down_proj.weight": "self_attn.q_a_proj",
            "self_attention.linear_kv_down_proj.weight": "self_attn.kv_a_proj_with_mqa",
            "self_attention.linear_q_up_proj.layer_norm_weight": "self_attn.q_a_layernorm",
            "self_attention.linear_kv_up_proj.layer_norm_weight": "self_attn.kv_a_layernorm",
            "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm",
        }.items():
            assert torch.equal(state[f"decoder.layers.0.{megatron}"], original[f"model.layers.0.{hf}.weight"])
        assert "decoder.layers.1.pre_mlp_layernorm.weight" in state


def test_the_flags_are_reported_and_stored(hf_folder, tmp_path):
    report = reloom.convert(hf_folder("deepseek_v3"), tmp_path / "run", "megatron", stage_layers="1,1,0,2")
    assert shlex.split(report.load_command) == report.load_flags
    assert "--pipeline-model-parallel-layout 'Et|t||t*2L'" in report.load_command
    assert '"--multi-latent-attention"' in (tmp_path / "run" / "reloom.json").read_text()


@pytest.mark.parametrize(
    ("recipe", "options", "cause"),
    [
        ("llama", {"tp": 3}, "--tp 3 does not divide the model's 4 attention heads"),
        ("llama", {"pp": 5}, "--stage-layers 2,3,3,2,2"),
        ("llama", {"pp": 13}, "only 12 layers"),
        ("llama", {"stage_layers": "5,5"}, "10 layers"),
        ("llama", {"vpp": 2}, "needs --pp"),
        ("llama", {"ep": 2}, "has none"),
        ("llama", {"impl": "apex"}, "neither"),
        ("llama", {"tp": 0}, "whole number"),
        ("mixtral", {"ep": 5}, "--ep 5 does not divide the model's 12 experts"),
        ("mixtral", {"etp": 3}, "--etp 3"),
        ("mixtral", {"grouped_gemm": True, "impl": "local"}, "Transformer Engine's names"),
        ("bert", {}, "norm_place is 'post'"),
    ],
)
def test_a_sharding_or_model_that_megatron_cannot_run_is_refused(recipe, options, cause, hf_folder, tmp_path):
    source = hf_folder(recipe)
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(source, tmp_path / "run", "megatron-legacy", **options)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("llama", {"hidden_act": "relu"}, "activation is 'relu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_scaling"),
        ("llama", {"rope_parameters": LLAMA3 | {"low_freq_factor": 2.0}}, "rope_scaling"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.5}}, "rope_scaling"),
        ("llama", {"rope_parameters": {"rope_theta": 1000.5}}, "rope_theta is 1000.5"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("deepseek_v3", {"rms_norm_eps": 1e-3}, "latent_norm_eps"),
        ("deepseek_v3", {"num_experts_per_tok": 6}, "router_group_score_experts is 2, but would become 3"),
        ("deepseek_v3", {"norm_topk_prob": False}, "router_normalised"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
    ],
)
def test_a_setting_with_no_counterpart_is_refused(recipe, settings, cause, hf_folder, tmp_path):
    source = hf_folder(recipe)
    with editing_json(source / "config.json") as config:
        config |= settings
    with pytest.raises(reloom.ReloomError, match=cause):
        reloom.convert(source, tmp_path / "run", "megatron")


def test_a_head_with_no_place_is_refused(tmp_path):
    source = saved(tmp_path / "hf", "qwen2", "Qwen2ForSequenceClassification")
    with pytest.raises(reloom.ReloomError, match=r"no place for score\.weight"):
        reloom.convert(source, tmp_path / "run", "megatron")


def test_parts_of_one_tensor_in_two_dtypes_are_refused(hf_folder, tmp_path):
    source = hf_folder("qwen2")
    with editing_tensors(source) as tensors:
        tensors["model.layers.0.mlp.up_proj.weight"] = tensors["model.layers.0.mlp.up_proj.weight"].half()
    with pytest.raises(reloom.ReloomError, match="Choose one with --dtype"):
        reloom.convert(source, tmp_path / "run", "megatron")
