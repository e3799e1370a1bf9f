"""DeepSeek-V3.2 and GLM-5, whose attention is sparse."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables import latent
from reloom.families.tables.mixtures import grouped_routing, mlp_layer_types, shared_experts
from reloom.families.tables.windows import layer_types
from reloom.model.blocks.sparse_attention import SparseAttention
from reloom.model.config import Config, Derived, Fields, Key, Setting, Usually, setting
from reloom.model.layering import per_layer
from reloom.model.rope import with_rope_parameters
from reloom.model.structure import Structure

_INDEXED = ("indexed_attention", "deepseek_sparse_attention")
_FIXED = latent.BIASED_SIGMOID | {"mixer": SparseAttention, "index_norm_eps": 1e-6}


def _require_indexed(config: Config, fields: Fields) -> Fields:
    layer_types(config, fields, _INDEXED, lambda layer: _INDEXED[0])
    return {}


def _settings(index_heads: int, groups: int, top_groups: int) -> list[Setting]:
    return [
        *latent.expert_counts(),
        *grouped_routing(groups, top_groups, scale=2.5),
        *latent.USUAL_ROUTING,
        latent.PREDICTION_LAYERS,
        shared_experts("n_shared_experts", 1),
        mlp_layer_types(dense_layers=3),
        Key("index_n_heads", "index_heads", default=index_heads),
        Key("index_head_dim", "index_head_size", default=128),
        Key("index_topk", "index_tokens", default=2048),
        Derived(("layer_types",), _require_indexed),
        Usually("mlp_bias", False),
    ]


def read_borrowing(config: Config, fields: Fields) -> Fields:
    layers, listed = fields["layers"], config.get("indexer_types") or config.get("index_topk_pattern")
    period, offset = (
        setting(config, "index_topk_freq", int, 1) or 1,
        setting(config, "index_skip_topk_offset", int, 2),
    )
    kinds = listed or ["shared" if max(layer - offset + 1, 0) % period else "full" for layer in range(layers)]
    if not isinstance(kinds, list | str) or len(kinds) != layers or kinds[0] not in ("full", "F"):
        raise ReloomError(f"The setting indexer_types must list {layers} layers, of which the first is full.")
    return {"index_borrowed": per_layer(kind in ("shared", "S") for kind in kinds)}


def _write_borrowing(structure: Structure) -> dict[str, Any]:
    kinds = ["shared" if borrowed else "full" for borrowed in structure.each("index_borrowed")]
    # vLLM reads only the second.
    return {"indexer_types": kinds, "index_topk_pattern": "".join(kind[0].upper() for kind in kinds)}


DEEPSEEK_V32 = latent.latent_family(
    "deepseek_v32",
    "DeepseekV32",
    [*_settings(index_heads=64, groups=8, top_groups=4), latent.OWN_NORM_EPS],
    {"num_key_value_heads": 128, "max_position_embeddings": 163840},
    **_FIXED,
)

_GLM = latent.latent_family(
    "glm_moe_dsa",
    "GlmMoeDsa",
    [
        *_settings(index_heads=32, groups=1, top_groups=1),
        Derived(("indexer_types",), read_borrowing, _write_borrowing),
        Usually("indexer_rope_interleave", True, stated=True),
    ],
    {"num_key_value_heads": 64, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5}
    | {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256},
    index_rope_interleaved=True,
    **_FIXED,
)
GLM_MOE_DSA = replace(_GLM, as_written=with_rope_parameters)
