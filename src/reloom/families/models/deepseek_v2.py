"""DeepSeek-V2 and V2-Lite."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables.latent import OWN_NORM_EPS, expert_counts, latent_family
from reloom.families.tables.mixtures import first_dense_layers, shared_experts
from reloom.model.config import Config, Derived, Fields, Key, Usually, setting
from reloom.model.structure import Structure

_PLAIN, _GROUPED = "greedy", "group_limited_greedy"


def _read_groups(config: Config, fields: Fields) -> Fields:
    method = setting(config, "topk_method", str, _PLAIN)
    if method not in (_PLAIN, _GROUPED):
        raise ReloomError(f"The setting topk_method must be {_PLAIN} or {_GROUPED}.")
    if method == _PLAIN:
        return {}
    groups, top = setting(config, "n_group", int), setting(config, "topk_group", int)
    return {
        "router_groups": groups,
        "router_top_groups": top,
        "router_group_score_experts": int(top < groups),
    }


def _write_groups(structure: Structure) -> dict[str, Any]:
    groups = structure["router_groups"]
    method = _GROUPED if groups > 1 else _PLAIN
    return {"topk_method": method, "n_group": groups, "topk_group": structure["router_top_groups"]}


DEEPSEEK_V2 = latent_family(
    "deepseek_v2",
    "DeepseekV2",
    settings=[
        *expert_counts(per_token=None),
        shared_experts("n_shared_experts", 2),
        first_dense_layers(0),
        Key("routed_scaling_factor", "router_scale", default=1.0),
        Derived(("topk_method", "n_group", "topk_group"), _read_groups, _write_groups),
        OWN_NORM_EPS,
        Usually("mlp_bias", False),
        # DeepSeek's own code and serving engines obey these; transformers has only the usual values.
        Usually("norm_topk_prob", False, stated=True),
        Usually("scoring_func", "softmax", stated=True),
        Usually("moe_layer_freq", 1, stated=True),
    ],
    defaults={"max_position_embeddings": 2048},
)
