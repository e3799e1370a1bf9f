"""The rows and rules that most architectures have."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reloom.errors import ReloomError
from reloom.layouts.gguf.architecture import HAS, Architecture
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.family import DENSE
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.schema import Schema, within
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS

WIDTH, KV_HEADS = "feed_forward_length", "attention.head_count_kv"
KEY_SIZE, VALUE_SIZE = "attention.key_length", "attention.value_length"
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
RMS_EPS = "attention.layer_norm_rms_epsilon"


def told_by(tensor: str, name: str) -> Setting:
    return Key(HAS + tensor, name, default=False)


SIZES: list[Setting] = [
    Key("vocab_size", "vocab_size"),
    Derived(
        ("context_length",),
        Key("context_length", "max_positions").read,
        lambda structure: {
            "context_length": structure["max_positions"] or 512
        },  # T5 has no limit, and was trained so.
    ),
    Key("embedding_length", "hidden_size"),
    Key("block_count", "layers"),
    Key("attention.head_count", "heads"),
]
MAY_TIE = Key(HAS + "output.weight", "tied", means={True: False, False: True}, default=False)
QKV_BIAS = told_by("attn_q.bias", "qkv_bias")
OUTPUT_BIAS = told_by("attn_output.bias", "attention_output_bias")
MLP_BIAS = told_by("ffn_up.bias", "mlp_bias")
MLP_WIDTH = Key(WIDTH, "ffn_size")
GROUPED_HEADS = Key(KV_HEADS, "kv_heads", default=lambda fields: fields["heads"])


def _even_share(fields: Fields) -> Any:
    return fields["hidden_size"] // fields["heads"]


HEAD_SIZE = [
    Key(KEY_SIZE, "head_size", default=_even_share),
    Key(VALUE_SIZE, "head_size", default=_even_share),
]
# These architectures size their projections by the hidden size alone.
EVEN_HEADS = Derived((), lambda config, fields: {"head_size": _even_share(fields)})


def each_layer(config: Config, key: str, fields: Fields, kind: type = int) -> list[Any]:
    """Gives a key that holds one value for all layers, or one for each."""
    values = config.get(key)
    if not isinstance(values, list):
        return [setting(config, key, kind)] * fields["layers"]
    if len(values) != fields["layers"]:
        raise ReloomError(f"The key {key} must have a value for each of {fields['layers']} layers.")
    return [setting({key: value}, key, kind, kind()) for value in values]


def layer_array(values: Sequence[int]) -> Any:
    return values[0] if len(set(values)) == 1 else np.array(values, np.int32)


def period_of(is_full: Sequence[bool]) -> int:
    """llama.cpp knows only patterns in which every so many layers end in one of full attention."""
    return is_full.index(True) + 1 if any(is_full) else len(is_full) + 1


def windows(usual_period: int, usual_window: int | None) -> Setting:
    def read(config: Config, fields: Fields) -> Fields:
        window, period = (
            setting(config, WINDOW, int, usual_window),
            setting(config, PATTERN, int, usual_period),
        )
        return {
            "window": per_layer(
                0 if period and not (n + 1) % period else window for n in range(fields["layers"])
            )
        }

    def write(structure: Structure) -> dict[str, Any]:
        each = structure.each("window")
        if not any(each) and usual_window == 0:
            return {}
        return {WINDOW: max(each) or structure["max_positions"], PATTERN: period_of([not w for w in each])}

    return Derived((WINDOW, PATTERN), read, write)


def _read_predictions(config: Config, fields: Fields) -> Fields:
    count = setting(config, "nextn_predict_layers", int, 0)
    if count >= fields["layers"]:
        raise ReloomError("The key nextn_predict_layers leaves no other layers.")
    return {"layers": fields["layers"] - count, "prediction_layers": count}


def _write_predictions(structure: Structure) -> dict[str, Any]:
    count = structure["prediction_layers"]
    return {"block_count": structure["layers"] + count, "nextn_predict_layers": count} if count else {}


PREDICTIONS = Derived(("nextn_predict_layers",), _read_predictions, _write_predictions)


def mlp(role: str, ending: str = "", **more: Any) -> list[Rule]:
    return [Rule(f"ffn_{part}{ending}", role + part, **more) for part in ("gate", "up", "down")]


ATTENTION = [
    Rule("attn_norm", "attention.norm"),
    Rule("attn_q", "attention.query"),
    Rule("attn_k", "attention.key"),
    Rule("attn_v", "attention.value"),
    Rule("attn_q_norm", "attention.query_norm"),
    Rule("attn_k_norm", "attention.key_norm"),
    Rule("attn_output", "attention.output"),
]
_LAYER = [
    *ATTENTION,
    Rule("ffn_norm", "mlp.norm"),
    *mlp("mlp."),
    Rule("ffn_norm", "moe.norm"),
    Rule("ffn_gate_inp", "moe.router"),
    Rule("exp_probs_b.bias", "moe.selection.bias"),
    *mlp("moe.experts.{}.", "_exps", stacked=True),
    *mlp("moe.shared.", "_shexp"),
    Rule("ffn_gate_inp_shexp", "moe.shared_gate"),
    Rule("nextn.enorm", "prediction.embedding_norm"),
    Rule("nextn.hnorm", "prediction.hidden_norm"),
    Rule("nextn.eh_proj", "prediction.projection"),
    Rule("nextn.shared_head_norm", "prediction.final_norm"),
]
LATE_NORM_NAMES = [Rule("post_attention_norm", "mlp.norm"), Rule("post_attention_norm", "moe.norm")]


def schema(layer: Sequence[Rule] = (), outside: Sequence[Rule] = ()) -> Schema:
    return Schema(
        Rule("token_embd", "embedding.words"),
        *within("blk.{}.", LAYERS, [*_LAYER, *layer]),
        Rule("output_norm", "final_norm"),
        Rule("output", "lm_head.output"),
        *outside,
    )


def decoder(
    name: str,
    families: str,
    settings: Sequence[Setting],
    layer: Sequence[Rule] = (),
    fixed: Mapping[str, Any] = {},
    *,
    outside: Sequence[Rule] = (),
    **more: Any,
) -> Architecture:
    """`layer` and `outside` override the usual rules, within a layer and not."""
    usual = {"kind": "decoder", "norm": "rms", "gated": True, "positions": "rotary", "activation": "silu"}
    return Architecture(
        name=name,
        families=families.split(),
        fixed={**usual, **DENSE, "parts": frozenset({"lm_head"}), **fixed},
        settings=[*SIZES, Key(RMS_EPS, "norm_eps"), *settings],
        schema=schema(layer, outside),
        **more,
    )
