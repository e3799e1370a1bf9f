"""Qwen2 and Qwen3, dense and with experts."""

from collections.abc import Callable
from typing import Any

from reloom.errors import ReloomError
from reloom.families.tables.decoder import MLP, decoder_family
from reloom.families.tables.mixtures import dense_layers_of, dense_on
from reloom.families.tables.windows import FULL, SLIDING, layer_types, window_on
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.packing import Rule
from reloom.model.schema import within
from reloom.model.structure import Structure


def window_switch(slides: Callable[[int, int], bool] | None, limit: int = 28) -> Setting:
    """`slides(layer, max_window_layers)` applies where layer_types is absent; None means every layer, always."""

    def read(config: Config, fields: Fields) -> Fields:
        window = setting({"sliding_window": 4096, **config}, "sliding_window", int, 0)
        first = setting(config, "max_window_layers", int, limit)
        if not (window and setting(config, "use_sliding_window", bool, False)):
            return {}
        if slides is None:
            return {"window": window}
        types = layer_types(config, fields, (FULL, SLIDING), lambda n: SLIDING if slides(n, first) else FULL)
        return window_on(types, window)

    def write(structure: Structure) -> dict[str, Any]:
        windows = structure.each("window")
        config: dict[str, Any] = {"use_sliding_window": any(windows), "sliding_window": max(windows) or None}
        if slides and any(windows):
            config["layer_types"] = [SLIDING if window else FULL for window in windows]
            # Older releases know only this key.
            sliding = [layer for layer, window in enumerate(windows) if window]
            config["max_window_layers"] = sliding[-1] + 1 if structure["experts"] else sliding[0]
        return config

    return Derived(("use_sliding_window", "sliding_window", "max_window_layers", "layer_types"), read, write)


def _read_dense_layers(config: Config, fields: Fields) -> Fields:
    listed, step = config.get("mlp_only_layers") or [], setting(config, "decoder_sparse_step", int, 1)
    if not isinstance(listed, list) or not step:
        raise ReloomError("The setting mlp_only_layers must be a list, and decoder_sparse_step positive.")
    return dense_on([n for n in range(fields["layers"]) if n in listed or (n + 1) % step], fields)


def experts(normalised: bool) -> list[Setting]:
    return [
        Key("num_experts", "experts", also="num_local_experts"),
        Key("moe_intermediate_size", "expert_size"),
        Key("norm_topk_prob", "router_normalised", default=normalised),
        Derived(
            ("mlp_only_layers", "decoder_sparse_step"),
            _read_dense_layers,
            lambda structure: {"mlp_only_layers": dense_layers_of(structure), "decoder_sparse_step": 1},
        ),
    ]


LATER_LAYERS_SLIDE = window_switch(lambda layer, limit: layer >= limit)
ATTENTION_BIAS = Key("attention_bias", "qkv_bias", "attention_output_bias", default=False)
SHARED_EXPERT = [
    *within("mlp.shared_expert.", "moe.shared.", MLP),
    Rule("mlp.shared_expert_gate", "moe.shared_gate"),
]

QWEN2 = decoder_family(
    "qwen2",
    "Qwen2",
    [LATER_LAYERS_SLIDE],
    defaults={"num_key_value_heads": 32},
    qkv_bias=True,
)

QWEN3 = decoder_family(
    "qwen3",
    "Qwen3",
    settings=[LATER_LAYERS_SLIDE, ATTENTION_BIAS],
    defaults={"num_key_value_heads": 32, "head_dim": 128},
    qk_norm=True,
)

QWEN2_MOE = decoder_family(
    "qwen2_moe",
    "Qwen2Moe",
    settings=[
        *experts(normalised=False),
        window_switch(lambda layer, limit: layer % 2 == 0 and layer < limit),
        Key("num_experts_per_tok", "experts_per_token", default=4),
        Key("shared_expert_intermediate_size", "shared_expert_size"),
        Key("qkv_bias", "qkv_bias", default=True),
    ],
    layer=SHARED_EXPERT,
    defaults={"num_key_value_heads": 16},
    shared_expert_gate=True,
)

QWEN3_MOE = decoder_family(
    "qwen3_moe",
    "Qwen3Moe",
    settings=[
        *experts(normalised=False),
        window_switch(None),
        ATTENTION_BIAS,
        Key("num_experts_per_tok", "experts_per_token", default=8),
    ],
    defaults={"num_key_value_heads": 4},
    qk_norm=True,
)
