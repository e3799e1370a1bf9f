"""GLM-5.3-Flash's provider, which builds a hybrid model with two layers for each of its own."""

from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.providers.base import MODELS, Provider
from reloom.layouts.megatron.providers.renaming import LANGUAGE_MODEL, Renaming
from reloom.layouts.megatron.providers.vision import tower_row
from reloom.layouts.megatron.settings.refused import LATENT_EPSILON
from reloom.layouts.megatron.tables.mamba2 import PATTERN, PREDICTION_PATTERN, pattern_in
from reloom.model.blocks.channel_delta import ChannelDelta
from reloom.model.blocks.pooled_attention import PooledAttention
from reloom.model.blocks.streams import StreamExperts, StreamMlp
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.structure import Structure
from reloom.model.vision import VISION

_SPEC = "glm5next.glm53flash_bridge.glm5next_hybrid_stack_spec"
_MIXERS, _FEEDS = {"K": ChannelDelta, "D": PooledAttention}, {"-": StreamMlp, "E": StreamExperts}
_BOUND = "kda_lower_bound"
# transformers has no other values.
_ALWAYS = {
    "experimental_attention_variant": "dsa",
    "multi_latent_attention": True,
    "qk_layernorm": True,
    "qk_pos_emb_head_dim": 0,
    "rotary_scaling_factor": 1.0,  # Any other would scale the softmax.
    "dsa_indexer_topk_freq": 1,
    "kda_two_stage_gates": True,
    "enable_mhc_connections": True,
    "mhc_norm_eps_inside_sqrt": True,
    "mhc_learned_output_contract": False,
}
_AS_KEYS = {"linear_num_value_heads": "delta_key_heads", "linear_value_head_dim": "delta_key_size"}
# These choose kernels and precisions, or act on a rotation that has no size here.
_IDLE = ("kda_safe_gate", "kda_disable_fp8", "dsa_indexer_rope_interleaved", "dsa_indexer_skip_topk_offset")


def _read(args: Config, fields: Fields) -> Fields:
    wanted = _ALWAYS | {key: fields[name] for key, name in _AS_KEYS.items()}
    wanted |= {LATENT_EPSILON: fields["norm_eps"]} if args.get(LATENT_EPSILON) else {}
    for name, value in wanted.items():
        if args.get(name) != value:
            raise ReloomError(f"The run's {name} is {args.get(name)!r:.40}, where GLM-5.3's is {value!r}.")
    pattern, bound = pattern_in(args).partition("/")[0], args.get(_BOUND)
    if not pattern or len(pattern) % 2 or {*pattern[::2]} - {*_MIXERS} or {*pattern[1::2]} - {*_FEEDS}:
        raise ReloomError(f"The run's {PATTERN} should pair K or D with - or E.")
    if fields["index_pool"] == 1:
        raise ReloomError("Megatron's indexer has no tensors for pools of one token, and transformers' has.")
    return {
        "layers": len(pattern) // 2,
        "mixer": per_layer(_MIXERS[symbol] for symbol in pattern[::2]),
        "feed": per_layer(_FEEDS[symbol] for symbol in pattern[1::2]),
        "kv_heads": fields["heads"],
        "delta_decay_limit": setting(
            {_BOUND: -bound if isinstance(bound, int | float) else bound}, _BOUND, float, 0.0
        ),
    }


def _write(structure: Structure) -> dict[str, Any]:
    symbols = {kind: symbol for symbol, kind in (_MIXERS | _FEEDS).items()}
    pairs = zip(structure.each("mixer"), structure.each("feed"), strict=True)
    pattern, limit = (
        "".join(symbols.get(kind, "?") for pair in pairs for kind in pair),
        structure["delta_decay_limit"],
    )
    return {
        **_ALWAYS,
        **{key: structure[name] for key, name in _AS_KEYS.items()},
        PATTERN: pattern,
        "hybrid_stack_spec": {"_target_": f"{MODELS}.{_SPEC}", "_call_": False},
        "num_layers": len(pattern),
        "moe_layer_freq": [int(symbol == "E") for symbol in pattern],
        "moe_grouped_gemm": True,
        "kv_channels": structure["value_head_size"],
        _BOUND: -limit or None,
        "kda_safe_gate": bool(limit),
        "mhc_keep_mappings_in_fp32": True,
        "apply_rope_fusion": False,
        # The index then scores as transformers does, with no rounding that would choose other tokens.
        "dsa_indexer_rotate_activation": False,
        "dsa_indexer_weights_proj_output_dtype": "fp32",
        "dsa_indexer_weights_proj_use_quantization": False,
        "dsa_indexer_loss_coeff": 0.0,
    }


GLM5_NEXT = Provider(
    classes=[
        "glm5next.glm53flash_bridge.GLM53FlashModelProvider",
        "glm5next.glm53flash_config.GLM53FlashModelConfig",
    ],
    specs=[_SPEC],
    fixed={"vision": "glm5", "averages_streams": True, "stream_eps": 1e-6, "rotated_head_size": 0},
    settings=[
        Key("qk_head_dim", "head_size"),
        Key("v_head_dim", "value_head_size"),
        Key("q_lora_rank", "query_rank"),
        Key("kv_lora_rank", "kv_rank"),
        Key("dsa_indexer_n_heads", "index_heads"),
        Key("dsa_indexer_head_dim", "index_head_size"),
        Key("dsa_indexer_topk", "index_tokens"),
        Key("dsa_indexer_kpool", "index_pool"),
        Key("dsa_indexer_kpool_always_select_tail", "index_keeps_tail", default=True),
        Key("dsa_indexer_k_norm_epsilon", "index_norm_eps", default=lambda fields: fields["norm_eps"]),
        Key("linear_num_key_heads", "delta_key_heads"),
        Key("linear_key_head_dim", "delta_key_size"),
        Key("linear_conv_kernel_dim", "delta_kernel"),
        Key("mhc_num_residual_streams", "streams"),
        Key("mhc_sinkhorn_iterations", "stream_iterations"),
        Derived(
            (
                PATTERN,
                PREDICTION_PATTERN,
                "is_hybrid_model",
                _BOUND,
                LATENT_EPSILON,
                *_ALWAYS,
                *_AS_KEYS,
                *_IDLE,
            ),
            _read,
            _write,
        ),
        tower_row("glm5", "glm5_next", "Glm5NextVisionConfig"),
    ],
    tower=[Rule("visual.", VISION)],
    renaming=Renaming(prefix=LANGUAGE_MODEL, layers_for_each=2),
    lacks=["--pp"],
    numbers_layers=True,
)
