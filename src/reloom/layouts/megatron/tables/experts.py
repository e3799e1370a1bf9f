"""A mixture of experts."""

from typing import Any

from reloom.layouts.megatron.tables.base import Cut, Naming, Table, is_on, marked_layers, norm
from reloom.layouts.megatron.tables.mlp import PROJECTIONS
from reloom.model.blocks.experts import Experts
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

EXPERTS = "mlp.experts.local_experts."
RULES = [
    Rule("mlp.router", "moe.router"),
    Rule("mlp.router.expert_bias", "moe.selection.bias"),
    Rule("mlp.fc1_latent_proj", "moe.latent_down", cut=Cut.WHOLE),
    Rule("mlp.fc2_latent_proj", "moe.latent_up", cut=Cut.WHOLE),
    *within(EXPERTS + "{}.", "moe.experts.{}.", PROJECTIONS),
    *within("mlp.shared_experts.", "moe.shared.", PROJECTIONS),
    Rule("mlp.shared_experts.gate_weight", "moe.shared_gate.weight"),
]


def _rules(naming: Naming) -> list[Rule]:
    return [
        norm("pre_mlp_layernorm", "mlp.linear_fc1", "moe.norm", naming.is_local and naming.fuses_norms),
        *RULES,
    ]


def _read_layers(args: Config, fields: Fields) -> Fields:
    if not setting(args, "num_experts", int, 0):
        return {}
    marks = marked_layers(
        args, "moe_layer_freq", fields["layers"], lambda layer, period: layer % (period or 1) == 0
    )
    return {"feed": per_layer(Experts if marked else Mlp for marked in marks)}


def _write_layers(structure: Structure) -> dict[str, Any]:
    marks = [int(feed is Experts) for feed in structure.each("feed")]
    return {} if all(marks) else {"moe_layer_freq": marks}


def _read_routing(args: Config, fields: Fields) -> Fields:
    chosen, top_groups = fields["experts_per_token"], setting(args, "moe_router_group_topk", int, 0)
    groups = setting(args, "moe_router_num_groups", int) if top_groups else 1
    is_sigmoid = fields["router_score"] == "sigmoid"
    return {
        "shared_expert_gate": fields["shared_expert_size"] > 0 and is_on(args, "moe_shared_expert_gate"),
        "router_normalised": chosen > 1 if is_sigmoid else not is_on(args, "moe_router_pre_softmax"),
        "router_scale": setting(args, "moe_router_topk_scaling_factor", float, 1.0) or 1.0,
        "router_groups": groups,
        "router_top_groups": top_groups or 1,
        "router_group_score_experts": chosen // top_groups if 0 < top_groups < groups else 0,
    }


def _write_routing(structure: Structure) -> dict[str, Any]:
    has_groups, is_sigmoid = structure["router_groups"] > 1, structure["router_score"] == "sigmoid"
    # Megatron rejects a softmax over one chosen expert.
    is_softmax_first = not structure["router_normalised"] or structure["experts_per_token"] == 1
    return {
        "moe_router_enable_expert_bias": structure["router_selection_bias"]
        and is_sigmoid,  # or it is rejected
        "moe_shared_expert_gate": structure["shared_expert_gate"],
        "moe_router_pre_softmax": is_softmax_first and not is_sigmoid,
        "moe_router_topk_scaling_factor": structure["router_scale"]
        if structure["router_scale"] != 1
        else None,
        "moe_router_num_groups": structure["router_groups"] if has_groups else None,
        "moe_router_group_topk": structure["router_top_groups"] if has_groups else None,
        "moe_router_dtype": "fp32" if is_sigmoid else None,  # as transformers routes
    }


_ROUTING_KEYS = (
    "moe_shared_expert_gate",
    "moe_router_pre_softmax",
    "moe_router_topk_scaling_factor",
    "moe_router_num_groups",
    "moe_router_group_topk",
)

TABLE = Table(
    block=Experts,
    rules=_rules,
    settings=[
        Key("num_experts", "experts"),
        Key("moe_router_topk", "experts_per_token", default=2),
        Key("moe_ffn_hidden_size", "expert_size", default=lambda fields: fields["ffn_size"]),
        Key("moe_shared_expert_intermediate_size", "shared_expert_size", default=0, null=0),
        Key(
            "moe_router_score_function",
            "router_score",
            default="softmax",
            means={s: s for s in ("softmax", "sigmoid")},
        ),
        Key("moe_latent_size", "expert_latent_size", default=0, quiet=True),
        Key("moe_router_enable_expert_bias", "router_selection_bias", default=False),
        Derived(_ROUTING_KEYS, _read_routing, _write_routing),
    ],
    layers=Derived(("moe_layer_freq",), _read_layers, _write_layers),
)
