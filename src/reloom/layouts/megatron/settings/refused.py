"""Megatron settings that change the arithmetic, or the order of rows, and that reloom does not map."""

from reloom.errors import ReloomError
from reloom.layouts.megatron.tables.base import is_on
from reloom.model.config import Config, setting

_HYBRID_SPECS = (
    *("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"),
    *("megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"),
)

# Each with the values that leave the model alone, or that a table maps. None, or an absent field, always does.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "attn_logit_softcapping": (),
    "qk_l2_norm": (False,),
    "post_self_attn_layernorm": (False,),  # slime
    "post_mlp_layernorm": (False,),
    "mrope_section": (),
    "experimental_attention_variant": ("gated_delta_net", "gdn", "dsa"),
    "dsa_fwd_use_dense_attn": (False,),
    "dsa_indexer_kpool": (1,),
    "dsa_indexer_mode": ("standard",),
    "dsa_indexer_scoring_relu": (True,),
    "csa_compress_ratios": (),
    "activation_func_tanh_clamp_scale": (),
    "activation_func_tanh_clamp_scale_linear": (),
    "use_grouped_gemm_for_dense_mlp": (False,),
    "dense_grouped_gemm": (False,),
    "use_mup": (False,),
    "enable_mhc_connections": (False,),
    "wide_residual": (False,),
    "wide_residual_num_streams": (1,),
    "heterogeneous_block_specs": (False,),
    "heterogeneous_layers_config_path": (),
    "heterogeneous_layers_config_encoded_json": (),
    "spec": ("local", *_HYBRID_SPECS),
    "yaml_cfg": (),
    "enable_gpt_oss": (False,),
    "export_qk_l2_norm": (False,),
    "mtp_hsm": (False,),
    "mtp_layer_spec": (),
    "gtp_weight_remat_size": (1,),
    "restore_modelopt_state": (False,),
    "transformations": (),
}
NEUTRAL_WITH_EXPERTS: dict[str, tuple[object, ...]] = {
    "moe_router_load_balancing_type": ("aux_loss", "seq_aux_loss", "global_aux_loss", "none", "noaux_tc"),
    "moe_router_force_load_balancing": (False,),
    "moe_router_force_biased": (),
    "moe_router_topk_limited_devices": (),
    "moe_num_hash_layers": (0,),
    "moe_apply_probs_on_input": (False,),
    "export_moe_apply_probs_on_input": (False,),
    "moe_mlp_glu_interleave_size": (),
    "moe_shared_expert_glu_interleave_size": (),
    "moe_shortcut_connection": (False,),
    "moe_use_norm_before_up_proj": (False,),
    "moe_extended_tp": (False,),
    "expert_gtp_weight_remat_size": (1,),
}
# Core models record this one and ignore it.
NEUTRAL_BEFORE_CORE: dict[str, tuple[object, ...]] = {"apply_residual_connection_post_layernorm": (False,)}
LATENT_EPSILON = "attention_latent_norm_epsilon"  # neutral where it is that of the other norms

REFUSED = {*NEUTRAL, *NEUTRAL_WITH_EXPERTS, *NEUTRAL_BEFORE_CORE, LATENT_EPSILON}


def require_neutral(args: Config) -> None:
    table = NEUTRAL | (NEUTRAL_WITH_EXPERTS if args.get("num_experts") else {})
    table |= NEUTRAL_BEFORE_CORE if args.get("use_legacy_models") else {}
    table |= {LATENT_EPSILON: (args.get("layernorm_epsilon"),)} if args.get("multi_latent_attention") else {}
    for name, neutral in table.items():
        value = args.get(name)
        for item in value if isinstance(value, list) else [value]:
            if item is not None and (not isinstance(item, str | int | float) or item not in neutral):
                shown = repr(item)[:80] if isinstance(item, str | int | float) else "set"
                raise ReloomError(
                    f"The run's {name} is {shown}. That changes what the model computes, or the order of "
                    "its weights, and reloom has no counterpart for it."
                )
    if _clamps_before_the_bias(args):
        raise ReloomError(
            "The run's bias_gelu_fusion is on and its experts are not grouped, so Megatron clamped the "
            "activation before it added the bias. No Hugging Face model computes that."
        )


def _clamps_before_the_bias(args: Config) -> bool:
    is_fused = is_on(args, "quick_geglu") and is_on(args, "bias_gelu_fusion")
    is_clamped = is_fused and bool(args.get("activation_func_clamp_value"))
    return (
        is_clamped and setting(args, "add_bias_linear", bool, True) and args.get("moe_grouped_gemm") is False
    )
