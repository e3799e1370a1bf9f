"""Brings a run that is read to the plain form of a GPT, where Megatron-Bridge has wrapped it or made it a hybrid.

A vision model holds its language model under a prefix. A hybrid model may have two layers for each of a GPT's: one for
the attention and one for the feed-forward block.
"""

import re

from reloom.layouts.megatron.formats.stacking import unstack
from reloom.layouts.megatron.placement.names import (
    INNER_HEAD,
    INNER_LAYER,
    LANGUAGE_MODEL,
    NEWER_INNER_LAYER,
    OUTPUT_LAYER,
)
from reloom.layouts.megatron.providers import PROVIDER, provider_of
from reloom.layouts.megatron.settings.args import structure_of
from reloom.layouts.megatron.tables.experts import EXPERTS
from reloom.layouts.megatron.tables.mamba2 import OLDER_PATTERN, PATTERN, PREDICTION_PATTERN, pattern_in
from reloom.model.config import Config
from reloom.model.ledger import Ledger

_STACKED_IN_TOWER = re.compile(
    r"(vision_model\.decoder\.(?:layers|deepstack_merger_list)\.)(\D.*)", re.DOTALL
)
# Under the prefix, `unstack` saw no stack of layers, and took the first axis of these for that of the experts.
_EXPERTS_BY_LAYER = re.compile(rf"decoder\.layers\.{re.escape(EXPERTS)}([0-9]+)\.(.*)", re.DOTALL)
_PAIRS = re.compile(r"((?:[G*][-E])+)(?:/\*[-E])*")
_LAYER = re.compile(r"^decoder\.layers\.([0-9]{1,9})\.")
_BY_WINDOW = re.compile(r"decoder\.layers\.([0-9]{1,9})\.self_attention_(sliding|global)\.(.*)", re.DOTALL)
_IN_PREDICTION = re.compile(rf"(?:{re.escape(INNER_LAYER)}|{re.escape(NEWER_INNER_LAYER)})layers\.[01]\.")
# Megatron-LM 0.21 saves the weights in their usual order whatever these say. Its optimizer's rows, and the weights
# that 0.20 saves, stay interleaved, and are refused.
_INTERLEAVING = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
_NEW_IN_0_21 = "rmsnorm_weight_decay_mult"
_MOST_STACKED = 1 << 14


def in_plain_form(args: Config, ledger: Ledger, optimizer: bool = False) -> Config:
    """Renames the ledger's tensors, and returns the args that go with the new names."""
    if wrapped := [name for name in ledger.tensors if name.startswith(LANGUAGE_MODEL)]:
        for name in wrapped:
            ledger.replace([name], {name.removeprefix(LANGUAGE_MODEL): ledger.tensors[name]})
        _unstack_by(ledger, _EXPERTS_BY_LAYER, "decoder.layers.{0}." + EXPERTS + "{number}.{1}")
        unstack(ledger)
        _unstack_by(ledger, _STACKED_IN_TOWER, "{0}{number}.{1}")
    if (second := f"{INNER_HEAD}.weight") in ledger and OUTPUT_LAYER in ledger:
        ledger.drop_duplicate(second, OUTPUT_LAYER, ledger.tensors[OUTPUT_LAYER])
    _join_attention_names(args, ledger)
    if _NEW_IN_0_21 in args and not optimizer:
        args = {**args, **dict.fromkeys(_INTERLEAVING)}
    pattern = pattern_in(args)
    pairs = _PAIRS.fullmatch(pattern)
    # A provider that splits the layers in its code records them whole.
    if pairs or (provider_of(args).is_split and "decoder.final_norm.weight" in ledger):
        _join_layers(ledger)
    if not pairs:
        return args
    mixers, feeds = pairs[1][::2], pairs[1][1::2]
    return {
        **args,
        **dict.fromkeys((PATTERN, OLDER_PATTERN, PREDICTION_PATTERN, "is_hybrid_model")),
        "num_layers": len(mixers),
        "mtp_num_layers": args.get("mtp_num_layers") or pattern.count("/"),
        "experimental_attention_variant": "gated_delta_net" if "G" in mixers else None,
        "linear_attention_freq": [int(mixer == "G") for mixer in mixers],
        "moe_layer_freq": [int(feed == "E") for feed in feeds],
    }


def _join_attention_names(args: Config, ledger: Ledger) -> None:
    """Where Gemma 4's two kinds of attention were stacked, each kind was counted by itself."""
    found = list(filter(None, map(_BY_WINDOW.fullmatch, ledger.tensors)))
    windows = structure_of(args, "decoder", 1).each("window") if found and args.get(PROVIDER) else []
    for match in found:
        layers = [layer for layer, window in enumerate(windows) if bool(window) == (match[2] == "sliding")]
        number, was_stacked = int(match[1]), not _LAYER.match(ledger.origin(match[0])[0])
        if not was_stacked or number < len(layers):  # else no rule places it
            name = f"decoder.layers.{layers[number] if was_stacked else number}.self_attention.{match[3]}"
            ledger.replace([match[0]], {name: ledger.tensors[match[0]]})


def _unstack_by(ledger: Ledger, pattern: re.Pattern[str], name: str) -> None:
    for found in list(filter(None, map(pattern.fullmatch, ledger.tensors))):
        stacked = ledger.tensors[found[0]]
        if stacked.shape and stacked.shape[0] <= _MOST_STACKED:  # else no rule places it
            parts = enumerate(stacked.unstack())
            ledger.replace([found[0]], {name.format(*found.groups(), number=n): part for n, part in parts})


def may_split_layers(args: Config) -> bool:
    return bool(_PAIRS.fullmatch(pattern_in(args))) or provider_of(args).is_split


def joined_name(name: str) -> str:
    name = _LAYER.sub(lambda layer: f"decoder.layers.{int(layer[1]) // 2}.", name)
    return _IN_PREDICTION.sub(INNER_LAYER, name).replace("decoder.final_norm.", "decoder.final_layernorm.")


def _join_layers(ledger: Ledger) -> None:
    def number(name: str) -> int:
        return int(layer[1]) if (layer := _LAYER.match(name)) else 0

    for name in sorted(ledger.tensors, key=number):  # so that each new name is free
        if joined_name(name) != name:
            ledger.replace([name], {joined_name(name): ledger.tensors[name]})
