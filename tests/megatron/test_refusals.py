"""Each setting that reloom refuses, spelt out here so that deleting its row fails a test."""

import pytest

from reloom import ReloomError
from reloom.layouts.megatron.settings.args import structure_of
from reloom.layouts.megatron.settings.refused import REFUSED
from tests.megatron.runs import set_args, written
from tests.megatron.test_reading import refused

RUN = {"num_layers": 2, "hidden_size": 24, "num_attention_heads": 4, "max_position_embeddings": 64}
RUN |= {"num_experts": 4, "use_legacy_models": True, "layernorm_epsilon": 1e-6}
LATENT = {
    "multi_latent_attention": True,
    "kv_lora_rank": 8,
    "qk_head_dim": 4,
    "qk_pos_emb_head_dim": 2,
    "v_head_dim": 6,
}

SWITCHES = """qk_l2_norm post_self_attn_layernorm post_mlp_layernorm use_grouped_gemm_for_dense_mlp
    dense_grouped_gemm use_mup enable_mhc_connections wide_residual dsa_fwd_use_dense_attn heterogeneous_block_specs
    enable_gpt_oss export_qk_l2_norm mtp_hsm restore_modelopt_state
    moe_router_force_load_balancing moe_apply_probs_on_input export_moe_apply_probs_on_input moe_shortcut_connection
    moe_use_norm_before_up_proj moe_extended_tp apply_residual_connection_post_layernorm"""
CHANGES = dict.fromkeys(SWITCHES.split(), True) | {
    "attn_logit_softcapping": 50.0,
    "dsa_indexer_kpool": 4,
    "dsa_indexer_mode": "simplified",
    "dsa_indexer_scoring_relu": False,
    "mrope_section": [16, 24, 24],
    "experimental_attention_variant": "gdn2",
    "csa_compress_ratios": [4, 128],
    "activation_func_tanh_clamp_scale": 3.0,
    "activation_func_tanh_clamp_scale_linear": 3.0,
    "wide_residual_num_streams": 4,
    "heterogeneous_layers_config_path": "layers.json",
    "heterogeneous_layers_config_encoded_json": "{}",
    "spec": ["our_specs", "layer"],
    "yaml_cfg": "model.yaml",
    "mtp_layer_spec": {"_target_": "our_specs.layer"},
    "gtp_weight_remat_size": 2,
    "transformations": {"real_quant_cfg": "fp8"},
    "moe_router_load_balancing_type": "sinkhorn",
    "moe_router_force_biased": 0.5,
    "moe_router_topk_limited_devices": 2,
    "moe_num_hash_layers": 1,
    "moe_mlp_glu_interleave_size": 32,
    "moe_shared_expert_glu_interleave_size": 32,
    "expert_gtp_weight_remat_size": 2,
    "attention_latent_norm_epsilon": 1e-5,
    # Values that a table has no counterpart for.
    "softmax_type": "off-by-one",
    "moe_router_score_function": "sqrtsoftplus",
    "normalization": "L2Norm",
    "position_embedding_type": "relative",
}


def test_control_the_run_itself_is_read():
    assert (
        structure_of(RUN, "decoder", 10)["experts"]
        == structure_of(RUN | LATENT, "decoder", 10)["experts"]
        == 4
    )


@pytest.mark.parametrize("name", CHANGES)
def test_the_setting_is_refused_by_name(name):
    with pytest.raises(ReloomError, match=rf"\b{name} is "):
        structure_of(RUN | (LATENT if "latent_norm" in name else {}) | {name: CHANGES[name]}, "decoder", 10)


def test_every_refused_setting_is_listed_here():
    assert REFUSED - CHANGES.keys() == set()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"glu_linear_offset": 1.0}, "activation_offset is 1.0"),
        ({"activation_func_clamp_value": 7.0}, "activation_limit is 7.0"),
        ({"swiglu": False, "quick_geglu": True, "softmax_type": "learnable"}, "softmax_offset"),
        ({"attention_output_gate": True}, "the settings imply"),
    ],
)
def test_a_setting_that_only_another_family_has_is_not_lost(args, cause, hf_folder):
    set_args(run := written(hf_folder("llama-tied"), "megatron"), **args)
    refused(run, cause)


def test_a_run_that_clamped_before_it_added_the_bias_is_refused(hf_folder):
    set_args(run := written(hf_folder("gpt_oss"), "megatron"), bias_gelu_fusion=True, moe_grouped_gemm=False)
    refused(run, "clamped the activation before it added the bias")
