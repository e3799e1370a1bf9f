"""The provider of DeepSeek-V4."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables import compressed_attention as layers
from reloom.layouts.megatron.providers.base import UNSTRETCHED, Provider
from reloom.layouts.megatron.providers.renaming import Renaming
from reloom.layouts.megatron.tables.mamba2 import PATTERN, pattern_in
from reloom.model.blocks.compressed_attention import CompressedAttention
from reloom.model.blocks.streams import StreamExperts
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.structure import Structure

_SYMBOLS = {"W": 0, "C": layers.INDEXED, "H": 128}
_RATIOS, _PREDICTION, _HASHED = "csa_compress_ratios", "mtp_hybrid_override_pattern", "moe_num_hash_layers"
_SPAN = "original_max_position_embeddings"
# transformers has no other values.
_ALWAYS = {
    "experimental_attention_variant": "dsv4_hybrid",
    "multi_latent_attention": True,
    "qk_layernorm": True,
    "rope_type": "yarn",
    "csa_dense_mode": False,
    "enable_mhc_connections": True,
    "mhc_norm_eps_inside_sqrt": True,
    "mhc_learned_output_contract": True,
    "moe_router_enable_expert_bias": True,
    "layernorm_epsilon": 1e-6,  # which it also adds to the streams' weights, where the blocks add this constant
}


def _ratios(args: Config, predictions: int) -> list[int]:
    pattern, *later = pattern_in(args).split("/")
    ratios = [_SYMBOLS.get(symbol, -1) for symbol in pattern[::2]]
    predicted = {*later, *[args.get(_PREDICTION) or "WE"] * bool(predictions)} <= {"WE"}
    if not ratios or -1 in ratios or pattern[1::2] != "E" * len(ratios) or not predicted:
        raise ReloomError(
            f"The run's {PATTERN} should pair W, C or H with E, and W with E in a prediction layer."
        )
    if args.get(_RATIOS) != _by_block(ratios, predictions):
        raise ReloomError(f"The run's {_RATIOS} are not those of its {PATTERN}.")
    return ratios


def _by_block(ratios: list[int], predictions: int) -> list[int]:
    return [each for ratio in ratios + [0] * predictions for each in (ratio, 0)]


def _read(args: Config, fields: Fields) -> Fields:
    for name, value in _ALWAYS.items():
        if args.get(name) != value:
            raise ReloomError(
                f"The run's {name} is {args.get(name)!r:.40}, where DeepSeek-V4's is {value!r}."
            )
    ratios, hashed = _ratios(args, fields["prediction_layers"]), setting(args, _HASHED, int, 0)
    theta, factor = (
        setting(args, "csa_compress_rotary_base", float),
        setting(args, "rotary_scaling_factor", float),
    )
    return {
        "layers": len(ratios),
        **layers.by_ratio(ratios, fields["rope_theta"], theta, layers.yarn(factor, args)),
        **layers.hashing(
            [n < hashed for n in range(len(ratios))], setting(args, "hash_moe_vocab_size", int, 0)
        ),
    }


def _write(structure: Structure) -> dict[str, Any]:
    ratios, predictions = structure.each("summary_tokens"), structure["prediction_layers"]
    symbols, (plain_theta, theta, scaling) = (
        {ratio: s for s, ratio in _SYMBOLS.items()},
        layers.rope_of(structure),
    )
    scaling = scaling or {
        "factor": 1.0,
        _SPAN: structure["max_positions"],
        "beta_fast": 32.0,
        "beta_slow": 1.0,
    }
    return {
        **UNSTRETCHED,
        **_ALWAYS,
        PATTERN: "".join(f"{symbols[ratio]}E" for ratio in ratios),
        _PREDICTION: "WE" if predictions else None,
        _RATIOS: _by_block(ratios, predictions),
        "num_layers": 2 * len(ratios),
        _HASHED: sum(map(bool, structure.each("hashed_tokens"))),
        "hash_moe_vocab_size": max(structure.each("hashed_tokens")) or None,
        "position_embedding_type": "rope",
        "rotary_base": int(plain_theta),
        "csa_compress_rotary_base": theta,
        "rotary_scaling_factor": scaling["factor"],
        **{key: scaling[key] for key in (_SPAN, "beta_fast", "beta_slow")},
        **dict.fromkeys(("window_size", "window_attn_skip_freq")),
        "moe_router_pre_softmax": False,
        "moe_router_dtype": "fp32",
        "apply_rope_fusion": False,
        "dsa_kernel_backend": "none",
    }


_KEYS = (PATTERN, _RATIOS, _PREDICTION, _HASHED, "cp_partition_mode")

DEEPSEEK_V4 = Provider(
    classes=[
        "deepseek.deepseek_v4_hybrid_provider.DeepSeekV4HybridModelProvider",
        "deepseek.deepseek_v4_config.DeepSeekV4ModelConfig",
    ],
    fixed={"mixer": CompressedAttention, "feed": StreamExperts, "kv_heads": 1, "stream_eps": 1e-6},
    settings=[
        Derived((*_KEYS, *_ALWAYS), _read, _write),
        Key("moe_router_score_function", "router_score", means={s: s for s in ("sqrtsoftplus", "sigmoid")}),
        Key("v_head_dim", "head_size"),
        Key("qk_pos_emb_head_dim", "rotated_head_size"),
        Key("q_lora_rank", "query_rank"),
        Key("output_projection_groups", "output_groups"),
        Key("output_projection_lora_rank", "output_rank"),
        Key("csa_window_size", "window"),
        Key("dsa_indexer_n_heads", "index_heads"),
        Key("dsa_indexer_head_dim", "index_head_size"),
        Key("dsa_indexer_topk", "index_tokens"),
        Key("mhc_num_residual_streams", "streams"),
        Key("mhc_sinkhorn_iterations", "stream_iterations"),
    ],
    assumed={"moe_router_score_function": "sigmoid", "layernorm_epsilon": 1e-6},
    renaming=Renaming(layers_for_each=2),
    only_for=["streams"],
    lacks=["--tp", "--pp"],
    numbers_layers=True,
)
