"""Sparse attention, which Megatron calls DSA."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.layouts.megatron.tables import latent_attention
from reloom.layouts.megatron.tables.base import Cut, Naming, Table, is_on
from reloom.model.blocks.sparse_attention import SparseAttention
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

_VARIANT = "experimental_attention_variant"
_PERIOD, _OFFSET = "dsa_indexer_topk_freq", "dsa_indexer_skip_topk_offset"
_INDEXER = [
    Rule("linear_wq_b", "index_query", cut=Cut.WHOLE),
    Rule("linear_wk", "index_key", cut=Cut.WHOLE),
    Rule("k_norm", "index_key_norm"),
    Rule("linear_weights_proj", "index_mix", cut=Cut.WHOLE),
]


def _rules(naming: Naming) -> list[Rule]:
    """The indexer reads the normed latent, so those norms stand alone, as they do in the local spec."""
    return [
        *latent_attention.TABLE.rules(replace(naming, is_local=True)),
        *within("self_attention.core_attention.indexer.", "attention.", _INDEXER),
    ]


def _read_layers(args: Config, fields: Fields) -> Fields:
    if args.get(_VARIANT) != "dsa":
        return {}
    if not is_on(args, "multi_latent_attention"):
        raise ReloomError(
            "The run's attention is sparse but not latent, which reloom has no counterpart for."
        )
    return {"mixer": SparseAttention}


def _write_layers(structure: Structure) -> dict[str, Any]:
    return {
        _VARIANT: "dsa",
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "apply_rope_fusion": False,
        # As transformers scores. In bfloat16, which is the default, other tokens are chosen now and then.
        "dsa_indexer_weights_proj_output_dtype": "fp32",
        "dsa_indexer_weights_proj_use_quantization": False,
    }


def _read_borrowing(args: Config, fields: Fields) -> Fields:
    period, offset = setting(args, _PERIOD, int, 1) or 1, setting(args, _OFFSET, int, 0) or 1
    numbers = range(1, fields["layers"] + 1)
    return {"index_borrowed": per_layer(max(number - offset, 0) % period != 0 for number in numbers)}


def _write_borrowing(structure: Structure) -> dict[str, Any]:
    borrowed = structure.each("index_borrowed")
    if not any(borrowed):
        return {}
    first = borrowed.index(True)
    return {_OFFSET: first, _PERIOD: [*borrowed[first:], False].index(False) + 1}


TABLE = Table(
    block=SparseAttention,
    rules=_rules,
    settings=[
        *latent_attention.TABLE.settings,
        Key("dsa_indexer_n_heads", "index_heads"),
        Key("dsa_indexer_head_dim", "index_head_size"),
        Key("dsa_indexer_topk", "index_tokens"),
        Key("dsa_indexer_k_norm_epsilon", "index_norm_eps", default=lambda fields: fields["norm_eps"]),
        Key("dsa_indexer_rope_interleaved", "index_rope_interleaved", default=False),
        Derived((_PERIOD, _OFFSET), _read_borrowing, _write_borrowing),
    ],
    layers=Derived((_VARIANT,), _read_layers, _write_layers),
    cut_by=latent_attention.TABLE.cut_by,
    needs_engine=True,
)
