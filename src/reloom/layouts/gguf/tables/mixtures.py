"""The decoders whose layers have experts."""

from collections.abc import Sequence
from typing import Any

from reloom.families.tables.mixtures import dense_layers_of, dense_on, shared_experts
from reloom.layouts.gguf.forms import Split, joined
from reloom.layouts.gguf.tables import rope
from reloom.layouts.gguf.tables.shared import (
    GROUPED_HEADS,
    HEAD_SIZE,
    KEY_SIZE,
    KV_HEADS,
    LATE_NORM_NAMES,
    MAY_TIE,
    PREDICTIONS,
    QKV_BIAS,
    VALUE_SIZE,
    WIDTH,
    decoder,
    told_by,
    windows,
)
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.config import Config, Derived, Fields, Key, Setting, only_written, setting
from reloom.model.packing import Rule
from reloom.model.schema import within
from reloom.model.structure import Structure
from reloom.tensor.lazy import Tensor, stack

EXPERT_COUNTS = [Key("expert_count", "experts"), Key("expert_used_count", "experts_per_token")]
EXPERTS: list[Setting] = [*EXPERT_COUNTS, Key("expert_feed_forward_length", "expert_size")]
SHARED_WIDTH = Key("expert_shared_feed_forward_length", "shared_expert_size")
# Configs have this width even if no layer is dense.
ANY_WIDTH = Derived(
    (WIDTH,),
    lambda config, fields: {"ffn_size": setting(config, WIDTH, int, 0) or fields["expert_size"]},
    lambda structure: {WIDTH: structure["ffn_size"] or structure["expert_size"]},
)
_GROUPS, _TOP_GROUPS, _DENSE_LAYERS = (
    "expert_group_count",
    "expert_group_used_count",
    "leading_dense_block_count",
)


def _read_groups(config: Config, fields: Fields) -> Fields:
    groups, top = (setting(config, key, int, 0) or 1 for key in (_GROUPS, _TOP_GROUPS))
    return {
        "router_groups": groups,
        "router_top_groups": top,
        "router_group_score_experts": 2 * (top < groups),
    }


def _write_groups(structure: Structure) -> dict[str, Any]:
    groups, top = structure["router_groups"], structure["router_top_groups"]
    return {_GROUPS: groups, _TOP_GROUPS: top} if top < groups else {}


ROUTING: list[Setting] = [
    Key("expert_weights_scale", "router_scale", default=1.0),
    Key("expert_weights_norm", "router_normalised", default=False),
    Derived((_GROUPS, _TOP_GROUPS), _read_groups, _write_groups),
]


def _like_deepseek(usual_score: int) -> list[Setting]:
    return [
        *EXPERTS,
        ANY_WIDTH,
        *ROUTING,
        Key("expert_gating_func", "router_score", means={1: "softmax", 2: "sigmoid"}, default=usual_score),
        shared_experts("expert_shared_count", 1),
        Derived(
            (_DENSE_LAYERS,),
            lambda config, fields: dense_on(range(setting(config, _DENSE_LAYERS, int, 0)), fields),
            lambda structure: {_DENSE_LAYERS: len(dense_layers_of(structure))},
        ),
        MAY_TIE,
        rope.THETA,
    ]


_HEADS = [GROUPED_HEADS, *HEAD_SIZE]
_PLAIN = [*EXPERTS, ANY_WIDTH, *_HEADS, rope.THETA, rope.scaling()]

QWEN3_MOE = decoder(
    "qwen3moe",
    "qwen3_moe",
    [*_PLAIN, MAY_TIE, QKV_BIAS],
    fixed={"feed": Experts, "qk_norm": True, "router_normalised": True},
)

GPT_OSS = decoder(
    "gpt-oss",
    "gpt_oss",
    [*_PLAIN, windows(2, None), only_written(lambda structure: {rope.LOCAL_BASE: structure["rope_theta"]})],
    [*LATE_NORM_NAMES, Rule("attn_sinks", "attention.sinks")],
    {"feed": Experts, "router_normalised": True, "activation": "quick_gelu"}
    | {"activation_limit": 7.0, "activation_offset": 1.0}
    | dict.fromkeys(("attention_sinks", "qkv_bias", "attention_output_bias", "mlp_bias"), True),
)

GLM4_MOE = decoder(
    "glm4moe",
    "glm4_moe",
    [
        PREDICTIONS,
        *_like_deepseek(usual_score=2),
        *_HEADS,
        rope.PARTIAL,
        rope.scaling(),
        QKV_BIAS,
        told_by("attn_q_norm.weight", "qk_norm"),
    ],
    LATE_NORM_NAMES,
    {"router_selection_bias": True},
)

_QUERY_RANK = "attention.q_lora_rank"


def _read_latent(config: Config, fields: Fields) -> Fields:
    # llama.cpp knows the models without a query latent by their sizes.
    is_lite = fields["layers"] in (26, 27) or (fields["layers"], fields["vocab_size"]) == (48, 128256)
    size, value_size = (
        setting(config, f"{key}_mla", int, 0) or setting(config, key, int) for key in (KEY_SIZE, VALUE_SIZE)
    )
    rank = 0 if is_lite else setting(config, _QUERY_RANK, int, 0)
    return {"query_rank": rank, "head_size": size, "value_head_size": value_size, "kv_heads": fields["heads"]}


def _write_latent(structure: Structure) -> dict[str, Any]:
    """llama.cpp attends in the latent itself, as if it were one key and value head."""
    return {
        _QUERY_RANK: structure["query_rank"],
        KV_HEADS: 1,
        KEY_SIZE: structure["kv_rank"] + structure["rotated_head_size"],
        VALUE_SIZE: structure["kv_rank"],
        f"{KEY_SIZE}_mla": structure["head_size"],
        f"{VALUE_SIZE}_mla": structure["value_head_size"],
    }


def _keys_and_values(tensor: Tensor, structure: Structure) -> list[Tensor]:
    sizes = [structure["head_size"] - structure["rotated_head_size"], structure["value_head_size"]]
    heads = [head.split(sizes) for head in tensor.chunk(structure["heads"])]
    return [stack([keys.transpose() for keys, _ in heads]), stack([values for _, values in heads])]


def _by_head(parts: Sequence[Tensor]) -> Tensor:
    heads = zip(parts[0].unstack(), parts[1].unstack(), strict=True)
    return joined([rows for key, value in heads for rows in (key.transpose(), value)])


_LATENT = [
    Rule("q", "query_direct"),
    Rule("q_a", "query_down"),
    Rule("q_a_norm", "query_latent_norm"),
    Rule("q_b", "query_up"),
    Rule("kv_a_mqa", "kv_down"),
    Rule("kv_a_norm", "kv_latent_norm"),
    Rule("kv_b", "kv_up"),
]

DEEPSEEK2 = decoder(
    "deepseek2",
    "deepseek_v3 deepseek_v2 glm4_moe_lite kimi_k2",
    [
        *_like_deepseek(usual_score=1),
        told_by("exp_probs_b.bias", "router_selection_bias"),
        Key("attention.kv_lora_rank", "kv_rank"),
        Key(rope.ROTATED, "rotated_head_size"),
        Derived((), _read_latent, _write_latent),
        rope.scaling(is_latent=True),
    ],
    within("attn_", "attention.", _LATENT),
    {"mixer": LatentAttention},
    splits={"attn_kv_b": Split(("attn_k_b", "attn_v_b"), _keys_and_values, _by_head)},
    unadapted=["output", *(f"attn_{rule.name}" for rule in _LATENT)],
)

ARCHITECTURES = [
    QWEN3_MOE,
    GPT_OSS,
    GLM4_MOE,
    DEEPSEEK2,
    rope.with_deep_stack(QWEN3_MOE, "qwen3vlmoe", "qwen3_vl_moe"),
]
