"""Models as OLMo-core's own builders configure them, with sizes that all differ."""

from olmo_core.nn import rope
from olmo_core.nn.attention import AttentionType, SlidingWindowAttentionConfig
from olmo_core.nn.feed_forward import FeedForwardConfig
from olmo_core.nn.layer_norm import LayerNormType
from olmo_core.nn.moe import MoEConfig, MoERouterConfig, MoERouterGatingFunction, MoEType
from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig, TransformerType

SIZES = {"d_model": 24, "vocab_size": 128, "n_layers": 4, "n_heads": 4, "n_kv_heads": 2, "head_dim": 8}
_OLMO = {"block_name": TransformerBlockType.reordered_norm, "qk_norm": True}
_YARN = rope.YaRNRoPEScalingConfig(factor=4.0, old_context_len=16)


def _like(**settings):
    return TransformerConfig.llama_like(**SIZES | {"hidden_size_multiple_of": 10} | settings)


def _mixture(kind=MoEType.dropless, size=20, router=None, **settings):
    experts = MoEConfig(
        name=kind,
        num_experts=6,
        hidden_size=size,
        capacity_factor=8.0 if kind == MoEType.default else None,
        router=MoERouterConfig(top_k=2, **router or {}),
    )
    usual = {
        "name": TransformerType.moe,
        "block_name": TransformerBlockType.moe_reordered_norm,
        "qk_norm": True,
    }
    return _like(feed_forward_moe=experts, **usual | settings)


def _fused():
    config = _like(**_OLMO)
    config.block.sequence_mixer.name = AttentionType.fused_v2
    return config


def _biased():
    """It leaves the biases at OLMo-core's default, which is to have them."""
    config = _like(feed_forward=FeedForwardConfig(hidden_size=40))
    config.block.sequence_mixer.bias = None
    return config


def _published_olmo3():
    config = TransformerConfig.olmo3_1M(128, n_layers=11, attn_backend=None)
    config.block.sequence_mixer.sliding_window.pattern = [5, 5, 5, -1]
    return config.with_rope_scaling(_YARN)


MODELS = {
    "olmo2": lambda: _like(**_OLMO),
    "olmo2-fused": _fused,
    "olmo2-new-base": lambda: _like(**_OLMO, rope_scaling=rope.ABFRoPEScalingConfig(new_theta=70)),
    "olmo3": _published_olmo3,
    # By default its first and last layers have no window, and the pattern begins at the second.
    "olmo3-shifted": lambda: _like(
        **_OLMO, n_layers=6, rope_theta=300, sliding_window=SlidingWindowAttentionConfig([5, -1, 5])
    ),
    "llama": lambda: _like(
        rope_scaling=rope.StepwiseRoPEScalingConfig(low_freq_proportion=0.3, old_context_len=40)
    ),
    "llama-linear": lambda: _like(rope_scaling=rope.PIRoPEScalingConfig(factor=3.0)),
    "llama-biased": _biased,
    "qwen3": lambda: _like(
        qk_norm=True, use_head_qk_norm=True, layer_norm_name=LayerNormType.qwen_rms, tie_word_embeddings=True
    ),
    "gemma3_text": lambda: TransformerConfig.gemma3_like(
        **SIZES, hidden_size=40, local_window_size=5, global_layer_interval=3, local_rope_theta=300
    ),
    "exaone4": lambda: _like(
        **_OLMO, use_head_qk_norm=True, no_global_rope=True, sliding_window=SlidingWindowAttentionConfig([5])
    ),
    "ernie4_5": lambda: _like(rope_type=rope.RoPEType.complex),
    "flex_olmo": _mixture,
    "flex_olmo-capacity": lambda: _mixture(MoEType.default),
    "flex_olmo-square": lambda: _mixture(MoEType.default, size=24),
    "olmoe": lambda: _mixture(block_name=TransformerBlockType.moe, head_dim=None, embed_scale=3.0),
    "minimax_m2": lambda: _mixture(
        block_name=TransformerBlockType.moe,
        router={
            "gating_function": MoERouterGatingFunction.sigmoid,
            "normalize_expert_weights": 1.0,
            "bias_gamma": 0.01,
        },
    ),
}
