"""Latent attention."""

from reloom.layouts.megatron.tables.attention import EXTRAS, WINDOW
from reloom.layouts.megatron.tables.base import Cut, Naming, Table, is_on, norm
from reloom.model.blocks.latent_attention import LatentAttention
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.packing import Rule
from reloom.model.schema import within


def _rules(naming: Naming) -> list[Rule]:
    own = [
        Rule("linear_q_proj", "query_direct", cut=Cut.ROWS),
        Rule("linear_q_down_proj", "query_down", cut=Cut.ROWS_IF_LOCAL),
        norm("q_layernorm", "linear_q_up_proj", "query_latent_norm", not naming.is_local),
        Rule("linear_q_up_proj", "query_up", cut=Cut.ROWS),
        Rule("linear_kv_down_proj", "kv_down", cut=Cut.ROWS_IF_LOCAL),
        norm("kv_layernorm", "linear_kv_up_proj", "kv_latent_norm", not naming.is_local),
        Rule("linear_kv_up_proj", "kv_up", cut=Cut.ROWS),
        Rule("linear_proj", "output", cut=Cut.COLUMNS),
    ]
    return [
        norm("input_layernorm", "self_attention.linear_qkv", "attention.norm", is_fused=False),
        *within("self_attention.", "attention.", own),
    ]


def _read_heads(args: Config, fields: Fields) -> Fields:
    head_size = setting(args, "qk_head_dim", int) + fields["rotated_head_size"]
    return {"head_size": head_size, "kv_heads": fields["heads"], "qkv_bias": False}


TABLE = Table(
    block=LatentAttention,
    rules=_rules,
    settings=[
        Key("q_lora_rank", "query_rank", default=0, null=0),
        Key("kv_lora_rank", "kv_rank"),
        Key("qk_pos_emb_head_dim", "rotated_head_size"),
        Derived(
            ("qk_head_dim",),
            _read_heads,
            lambda structure: {"qk_head_dim": structure["head_size"] - structure["rotated_head_size"]},
        ),
        Key("v_head_dim", "value_head_size"),
        # Read and never written, so that a run that has one is refused and not taken for one that has none.
        *(Derived(row.keys, row.read) for row in (WINDOW, *EXTRAS)),
    ],
    layers=Derived(
        ("multi_latent_attention",),
        lambda args, fields: {"mixer": LatentAttention} if is_on(args, "multi_latent_attention") else {},
        lambda structure: {"multi_latent_attention": True, "qk_layernorm": True},
    ),
    cut_by=[("heads", "attention heads")],
)
