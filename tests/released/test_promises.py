"""What a program that was written against the released version relies on."""

import dataclasses
import json

import pytest

import reloom
from tests.files import command, editing_json, tensors_in
from tests.megatron.runs import set_args, written
from tests.models import saved

FLAT_FIELDS = """kind vocab_size hidden_size layers decoder_layers prediction_layers heads kv_heads head_size qkv_bias
    attention_output_bias qk_norm scaled_attention window window_layers query_rank kv_rank rotated_head_size
    value_head_size latent_norm_eps ffn_size activation gated mlp_bias norm norm_eps norm_place embedding_norm positions
    max_positions rope_theta rope_scaling rotary_fraction relative_buckets relative_distance token_types task_types
    experts experts_per_token expert_size dense_layers shared_expert_size shared_expert_gate router_score
    router_normalised router_scale router_selection_bias router_groups router_top_groups router_group_score_experts
    parts tied scaled_logits labels other"""


def test_the_architecture_keeps_every_flat_field(hf_folder):
    arch = reloom.open(hf_folder("qwen2-window")).architecture
    assert [field.name for field in dataclasses.fields(arch)] == FLAT_FIELDS.split()
    assert (arch.window, arch.window_layers, arch.dense_layers, arch.other) == (5, (1, 2, 3), (), {})


def test_inspect_gives_the_flat_fields(hf_folder):
    assert json.loads(command("inspect", hf_folder("qwen3_moe"), "--json").stdout)["architecture"] == {
        "kind": "decoder",
        "vocab_size": 101,
        "hidden_size": 24,
        "layers": 4,
        "heads": 4,
        "kv_heads": 2,
        "head_size": 8,
        "qk_norm": True,
        "ffn_size": 40,
        "activation": "silu",
        "gated": True,
        "norm": "rms",
        "norm_eps": 1e-4,
        "positions": "rotary",
        "max_positions": 64,
        "rope_theta": 5000.0,
        "experts": 12,
        "experts_per_token": 3,
        "expert_size": 20,
        "dense_layers": [1],
        "router_normalised": True,
        "parts": ["lm_head"],
    }


def test_diff_sees_a_setting_that_has_no_flat_field(hf_folder, tmp_path):
    result = reloom.diff(hf_folder("gpt_oss"), saved(tmp_path / "other", "gpt_oss", swiglu_limit=3.0))
    assert [(setting.name, setting.a, setting.b) for setting in result.settings] == [
        ("activation_limit", 0.9, 3.0)
    ]
    assert not result.equal


def test_tensors_keep_their_roles_and_a_zero_centred_norm_has_its_one(hf_folder):
    source = hf_folder("qwen3")
    stored = tensors_in(source)
    set_args(run := written(source), layernorm_zero_centered_gamma=True)
    tensors = reloom.open(run).tensors
    assert (
        tensors["layers.3.attention.key.weight"].read()
        == stored["model.layers.3.self_attn.k_proj.weight"].numpy()
    ).all()
    assert (tensors["final_norm.weight"].read() == (stored["model.norm.weight"] + 1).numpy()).all()


@pytest.mark.parametrize("recipe", ["gpt_oss", "qwen3_next", "qwen3_moe"])
def test_a_model_answers_to_its_stored_names_too(recipe, hf_folder):
    source = hf_folder(recipe)
    model = reloom.open(source)
    assert "layers.2.moe.experts.11.up.weight" in list(model.tensors)
    for name, tensor in tensors_in(source).items():
        assert (model.tensors[name].read() == tensor.numpy()).all() and model.origins[name] == (name,)


@pytest.mark.parametrize(
    ("recipe", "model_type"), [("mistral", "llama"), ("phi3", "llama"), ("qwen3_moe", "qwen3_moe")]
)
def test_of_families_that_fit_a_run_equally_the_former_choice_wins(recipe, model_type, hf_folder):
    with editing_json((source := hf_folder(recipe)) / "config.json") as config:
        config["sliding_window"] = None
        config["partial_rotary_factor"] = config["rope_parameters"]["partial_rotary_factor"] = 1.0
    assert reloom.open(written(source)).hf_config()["model_type"] == model_type
