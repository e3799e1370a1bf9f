"""Qwen4-Exp's names and settings that transformers and Megatron-Bridge share."""

from collections.abc import Mapping
from typing import Any

from reloom.errors import ReloomError
from reloom.model.blocks.delta_net import DeltaNet
from reloom.model.blocks.gated_streams import GatedStreamAttention, GatedStreamDeltaNet
from reloom.model.config import Config, Derived, Fields, Key, Setting, read_settings, setting, write_settings
from reloom.model.layering import in_layer, per_layer
from reloom.model.packing import Rule
from reloom.model.structure import Structure

LISTED, PARTS = "ple_layer_ids", "split_ngram_parts"

STREAMS = [
    Rule("hc_norm", "gain"),
    Rule("input_mix_weight_down", "down"),
    Rule("input_mix_weight_up", "up"),
    Rule("block_inject_weight", "write"),
]
INDEX = [
    Rule("indexer.index_qk_proj", "index_query_key"),
    Rule("indexer.q_layernorm", "index_query_norm"),
    Rule("indexer.k_layernorm", "index_key_norm"),
]
NGRAMS = [
    Rule("key_proj", "key"),
    Rule("value_proj", "value"),
    *(Rule(f"norm_{name}", f"{name}_gain") for name in ("key", "query", "conv")),
    Rule("conv1d", "conv"),
    Rule("ple_embedding.layer_multipliers", "multipliers.weight"),
    Rule("ple_embedding.ngram_heads_vocab_sizes", "head_sizes.weight"),
    Rule("ple_embedding.ngram_heads_offsets", "head_starts.weight"),
]
WHOLE_TABLE = Rule("ple_embedding.ngram_embedding.weight", "table.{}.weight", joined=True)

_NGRAM_DEFAULTS = {"length": 3, "heads": 8, "base": 20_000_000, "multiple": 128, "seed": 1234}


def _read_mixers(config: Config, fields: Fields) -> Fields:
    kinds = (in_layer(fields, layer)["mixer"] for layer in range(fields["layers"]))
    return {
        "mixer": per_layer(
            GatedStreamDeltaNet if kind is DeltaNet else GatedStreamAttention for kind in kinds
        )
    }


# It follows the row that says which layers are linear.
MIXERS = Derived((), _read_mixers)


def ngram_settings(spelt: Mapping[str, str], end: Setting) -> Setting:
    """`spelt` has the keys that the two frameworks name differently, and `end` reads the token that ends a text."""
    rows: list[Setting] = [
        *(Key(spelt[name], f"ngram_{name}", default=usual) for name, usual in _NGRAM_DEFAULTS.items()),
        Key("ple_embed_dim", "ngram_width", default=lambda fields: fields["hidden_size"]),
        Key("ple_conv_kernel_size", "ngram_kernel", default=4),
        Key(PARTS, "ngram_parts", default=512),
        end,
    ]

    def read(config: Config, fields: Fields) -> Fields:
        if not (listed := config.get(LISTED)):
            return {}
        numbers = range(1, fields["layers"] + 1)
        linear = [n for n in numbers if in_layer(fields, n - 1)["mixer"] is GatedStreamDeltaNet]
        if not isinstance(listed, list) or any(number not in linear for number in listed):
            raise ReloomError(f"The setting {LISTED} must list layers of linear attention, counted from 1.")
        tables = per_layer(listed.index(n) + 1 if n in listed else 0 for n in numbers)
        return read_settings(rows, config, fields) | {"ngram_table": tables}

    def write(structure: Structure) -> dict[str, Any]:
        layers = enumerate(zip(structure.each("mixer"), structure.each("ngram_table"), strict=True), 1)
        tables = {n: table for n, (mixer, table) in layers if table and mixer is GatedStreamDeltaNet}
        listed = sorted(tables, key=tables.__getitem__)
        return {LISTED: listed} | (write_settings(rows, structure) if listed else {})

    return Derived((LISTED, *(key for row in rows for key in row.keys)), read, write)


def read_ends(ends: Any, key: str) -> Fields:
    """Of several tokens that end a text, the first ends an n-gram."""
    first = ends[0] if isinstance(ends, list) and ends else ends
    return {"ngram_end": setting({key: first}, key, int, 0 if first == 0 else None), "end_tokens": ends}


def ends_of(structure: Structure) -> Any:
    ends, first = structure.settings.get("end_tokens"), structure["ngram_end"]
    return ends if isinstance(ends, list) and ends[:1] == [first] else first
