"""Every key of OLMo-core's model config, by class. The rope's are in `rope`."""

from reloom.layouts.olmo_core.sections import Keys

MODEL = Keys(
    "nn.transformer.config.TransformerConfig",
    "name d_model vocab_size n_layers block block_pattern block_overrides lm_head embed_scale tie_word_embeddings",
    # Release 1 kept the last five here.
    """dtype init_method init_seed init_std embedding_init_std freeze_params
    compile dp_config tp_config ac_config float8_config""",
    {"embedding_norm": ()},
)
BLOCK = Keys(
    "nn.transformer.config.TransformerBlockConfig",
    "name sequence_mixer attention layer_norm feed_forward feed_forward_moe",
    "dropout",
    {"attention_residual_alpha": (1,), "feed_forward_residual_alpha": (1,)},
)
ATTENTION = Keys(
    "nn.attention.AttentionConfig",
    "n_heads n_kv_heads head_dim bias rope qk_norm use_head_qk_norm sliding_window",
    """dropout use_flash backend dtype mxfp8_projections mxfp8_qkv_projection mxfp8_out_projection
    use_recompute_qkv_prep mxfp8_save_qkv_for_backward""",
    {
        "type": ("attention",),
        "name": ("default", "fused", "fused_v2"),
        "gate": (),
        "clip_qkv": (),  # It clips before the norms of queries and keys, and transformers' OLMoE after them.
        "scalable_softmax": (False,),
        "qk_norm_per_head_gains": (False,),
        "attention_sinks": (False,),
    },
)
WINDOW = Keys(
    "nn.attention.SlidingWindowAttentionConfig",
    "pattern force_full_attention_on_first_layer force_full_attention_on_last_layer",
)
NORM = Keys(
    "nn.layer_norm.LayerNormConfig", "name eps bias", "full_precision dtype", {"elementwise_affine": (True,)}
)
MLP = Keys(
    "nn.feed_forward.FeedForwardConfig", "hidden_size bias activation", "dtype", {"name": ("default",)}
)
EXPERTS = Keys(
    "nn.moe.moe.MoEConfig",
    "name num_experts hidden_size capacity_factor router",
    "lb_loss_weight lb_loss_granularity z_loss_weight scale_loss_by_num_layers dtype",
    # It weighs a shared expert by 1 / (top_k + 1), which no family does.
    {"shared_mlp": (), "latent_moe": ()},
)
ROUTER = Keys(
    "nn.moe.router.MoERouterConfig",
    "top_k normalize_expert_weights bias_gamma gating_function",
    "jitter_eps dtype",
    {
        "name": ("default",),
        "normalize_expert_weights": (1,),
        "uniform_expert_assignment": (False,),
        "random_expert_assignment": (False,),
    },
)
HEAD = Keys("nn.lm_head.LMHeadConfig", "layer_norm bias", "dtype loss_implementation", {"name": ("default",)})

# For each kind of block: whether it has experts, norms its inputs, and norms its outputs.
BLOCK_KINDS = {
    "default": (False, True, False),
    "reordered_norm": (False, False, True),
    "peri_norm": (False, True, True),
    "moe": (True, True, False),
    "moe_reordered_norm": (True, False, True),
}
ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_new"}
