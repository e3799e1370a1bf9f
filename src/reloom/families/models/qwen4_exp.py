"""Qwen4-Exp, without its vision tower and with it."""

from dataclasses import replace
from typing import Any

from reloom.families.live_names import FUSED_EXPERTS
from reloom.families.models import qwen, qwen3_5, qwen_vl
from reloom.families.tables import delta_net, gated_streams
from reloom.families.tables.decoder import UNUSED, decoder_family, position_sections
from reloom.families.tables.vision import with_vision
from reloom.families.tables.windows import FULL
from reloom.model.blocks.gated_streams import GatedStreamExperts
from reloom.model.config import Config, Derived, Fields, Key, Usually
from reloom.model.packing import Rule
from reloom.model.rope import with_rope_parameters
from reloom.model.schema import within

_END = "eos_token_id"
_NGRAMS = gated_streams.ngram_settings(
    {"length": "ngram_size", "heads": "heads_per_ngram", "base": "ngram_vocab_size_base", "seed": "seed"}
    | {"multiple": "make_ngram_vocab_size_divisible_by"},
    Derived(
        (),
        lambda config, fields: gated_streams.read_ends(config.get(_END), _END),
        lambda structure: {_END: gated_streams.ends_of(structure)},
    ),
)


def _read_kinds(config: Config, fields: Fields) -> Fields:
    """transformers saves `indexed_attention`, and reads the older word too."""
    if isinstance(types := config.get("layer_types"), list):
        config = {**config, "layer_types": [FULL if kind == "indexed_attention" else kind for kind in types]}
    return delta_net.MIXERS.read(config, fields)


def _read_ngrams(config: Config, fields: Fields) -> Fields:
    """transformers numbers the tables by their layers, in whatever order the config lists those."""
    listed: Any = config.get(gated_streams.LISTED)
    if isinstance(listed, list) and all(type(number) is int for number in listed):
        config = {**config, gated_streams.LISTED: sorted(set(listed))}
    return _NGRAMS.read(config, fields)


_TEXT = decoder_family(
    "qwen4_exp_text",
    "Qwen4Exp",
    settings=[
        replace(delta_net.MIXERS, read=_read_kinds),
        gated_streams.MIXERS,
        *delta_net.SIZES,
        qwen.ATTENTION_BIAS,
        Key("partial_rotary_factor", "rotary_fraction", default=1.0),
        position_sections(),
        Key("num_experts", "experts", default=512),
        Key("num_experts_per_tok", "experts_per_token", default=10),
        Key("moe_intermediate_size", "expert_size", "ffn_size", default=512),
        Key("shared_expert_intermediate_size", "shared_expert_size", default=512),
        Key("norm_topk_prob", "router_normalised", default=True),
        Key("output_gate_type", "delta_gate", default=lambda fields: fields["activation"]),
        Key("hc_count", "gated_streams", default=4),
        Key("hc_lowrank", "stream_rank", default=320),
        Key("indexer_n_heads", "index_heads"),
        Key("indexer_head_dim", "index_head_size"),
        Key("indexer_compress_ratio", "index_block_size"),
        Key("indexer_budget", "index_budget"),
        Usually("indexer_kv_heads", 1, stated=True),
        Derived(_NGRAMS.keys, _read_ngrams, _NGRAMS.write),
    ],
    layer=[
        *delta_net.LAYER,
        *qwen3_5.LAYER,
        *within("self_attn.", "attention.", gated_streams.INDEX),
        *within("attn_hyper_connection.", "attention.streams.", gated_streams.STREAMS),
        *within("attn_hyper_connection.", "delta.streams.", gated_streams.STREAMS),
        *within("mlp_hyper_connection.", "moe.streams.", gated_streams.STREAMS),
        *within("ple.", "delta.ngrams.", gated_streams.NGRAMS),
        Rule("ple.ple_embedding.ngram_embedding.shard_{}", "delta.ngrams.table.{}"),
    ],
    live=[*FUSED_EXPERTS, *within("ple.", "delta.ngrams.", [gated_streams.WHOLE_TABLE])],
    outside=within("model.hyper_connection_mixer.", "gated_join.", gated_streams.STREAMS),
    defaults={"num_key_value_heads": 2, "head_dim": 256, "intermediate_size": UNUSED},
    centred=["*.attention.*"],
    feed=GatedStreamExperts,
    qk_norm=True,
    attention_gate=True,
    shared_expert_gate=True,
)

QWEN4_EXP_TEXT = replace(
    _TEXT,
    classes={"Qwen4ExpForCausalLM": {"lm_head"}, "Qwen4ExpTextModel": set()},
    as_written=with_rope_parameters,
    may_not_fit=True,
)
QWEN4_EXP = with_vision(
    QWEN4_EXP_TEXT,
    "qwen4_exp",
    "Qwen4ExpForConditionalGeneration",
    "qwen4",
    qwen_vl.TOWER,
    [position_sections((11, 11, 10))],
)
