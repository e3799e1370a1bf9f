"""Gemma 4's blocks. The dense model has local layers, and the one with experts has Transformer Engine's."""

from reloom.layouts.megatron.tables import attention, experts
from reloom.layouts.megatron.tables.base import Naming, Table, norm
from reloom.layouts.megatron.tables.mlp import PROJECTIONS
from reloom.model.blocks.layer_inputs import ClosingExperts, ClosingMlp
from reloom.model.blocks.sharing_attention import SharingAttention
from reloom.model.packing import Rule
from reloom.model.schema import within


def _attention(naming: Naming) -> list[Rule]:
    return [
        norm("input_layernorm", "self_attention.linear_qkv", "attention.norm", is_fused=naming.has_experts),
        *within("self_attention.", "attention.", attention.RULES),
        *([] if naming.has_experts else [Rule("post_self_attn_layernorm", "attention.output_norm")]),
    ]


_MLP = [
    Rule("pre_mlp_layernorm", "norm"),
    *within("mlp.", "", PROJECTIONS),
    Rule("post_mlp_layernorm", "output_norm"),
    Rule("per_layer_input_gate", "input_gate"),
    Rule("per_layer_projection", "input_up"),
    Rule("post_per_layer_input_norm", "input_norm"),
    Rule("layer_scalar", "layer_scale.weight"),
]
_EXPERTS = [
    Rule("pre_mlp_layernorm", "norm"),
    Rule("mlp.router.scale", "router_input_scale.weight"),
    Rule("mlp.router.per_expert_scale", "expert_scales.weight"),
    Rule("mlp.post_moe_layernorm", "experts_output_norm"),
    Rule("pre_shared_expert_layernorm", "shared_norm"),
    Rule("mlp.post_shared_expert_layernorm", "shared_output_norm"),
    Rule("post_ffn_layernorm", "output_norm"),
    Rule("layer_scalar", "layer_scale.weight"),
]

TABLES = (
    Table(
        block=SharingAttention,
        rules=_attention,
        settings=attention.TABLE.settings,
        cut_by=attention.TABLE.cut_by,
    ),
    Table(block=ClosingMlp, rules=lambda naming: within("", "mlp.", _MLP)),
    Table(
        block=ClosingExperts,
        rules=lambda naming: [*experts.RULES, *within("", "moe.", _EXPERTS)],
        settings=experts.TABLE.settings,
    ),
)
