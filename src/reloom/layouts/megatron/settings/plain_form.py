"""Brings a run's args to those of a plain GPT, where Megatron built it as a hybrid model or saves it as another."""

import re

from reloom.layouts.megatron.tables.base import marked_layers
from reloom.layouts.megatron.tables.mamba2 import OLDER_PATTERN, PATTERN, PREDICTION_PATTERN, pattern_in
from reloom.model.config import Config

NEW_IN_0_21 = "rmsnorm_weight_decay_mult"

_PAIRS = re.compile(r"((?:[G*][-E])+)(?:/\*[-E])*")
# Megatron-LM 0.21 saves the weights in their usual order whatever these say. Its optimizer's rows, and the weights
# that 0.20 saves, stay interleaved, and are refused.
_INTERLEAVING = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


def in_plain_form(args: Config, optimizer: bool = False) -> Config:
    if NEW_IN_0_21 in args and not optimizer:
        args = {**args, **dict.fromkeys(_INTERLEAVING)}
    return unpaired(args)


def unpaired(args: Config) -> Config:
    if not (pairs := _PAIRS.fullmatch(pattern := pattern_in(args))):
        return args
    mixers, feeds = pairs[1][::2], pairs[1][1::2]
    # These count the blocks, as a list or as a period.
    marked = {
        "window_attn_skip_freq": lambda n, period: (n + 1) % period,
        "no_rope_freq": lambda n, period: not (n + 1) % period,
    }
    return {
        **args,
        **{
            name: [int(mark) for mark in marked_layers(args, name, len(pairs[1]), marks)[::2]]
            for name, marks in marked.items()
            if args.get(name)
        },
        **dict.fromkeys((PATTERN, OLDER_PATTERN, PREDICTION_PATTERN, "is_hybrid_model")),
        "num_layers": len(mixers),
        "mtp_num_layers": args.get("mtp_num_layers") or pattern.count("/"),
        "experimental_attention_variant": "gated_delta_net" if "G" in mixers else None,
        "linear_attention_freq": [int(mixer == "G") for mixer in mixers],
        "moe_layer_freq": [int(feed == "E") for feed in feeds],
    }


def pairs_layers(args: Config) -> bool:
    return bool(_PAIRS.fullmatch(pattern_in(args)))
