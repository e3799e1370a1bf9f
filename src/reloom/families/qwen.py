"""Qwen2 and Qwen3, dense and with experts."""

from collections.abc import Callable, Sequence
from typing import Any

from reloom.errors import ReloomError
from reloom.families.decoder import MLP, decoder_family, window_on
from reloom.model.architecture import Architecture
from reloom.model.config import Config, Derived, Fields, Key, Setting, setting
from reloom.model.schema import Rule, within

_SLIDING, _FULL = "sliding_attention", "full_attention"


def _window(slides: Callable[[int, int], bool] | None) -> Setting:
    """`slides(layer, max_window_layers)` applies where layer_types is absent; None means every layer, always."""

    def read(config: Config, fields: Fields) -> Fields:
        window = setting({"sliding_window": 4096, **config}, "sliding_window", int, 0)
        types, limit = config.get("layer_types"), setting(config, "max_window_layers", int, 28)

        def sliding(layers: int) -> Sequence[int]:
            if slides is None or types is None:
                return [layer for layer in range(layers) if slides is None or slides(layer, limit)]
            if (
                not isinstance(types, list)
                or len(types) != layers
                or any(t not in (_SLIDING, _FULL) for t in types)
            ):
                raise ReloomError(
                    f"The setting layer_types must list {_FULL} or {_SLIDING} for {layers} layers."
                )
            return [layer for layer, kind in enumerate(types) if kind == _SLIDING]

        return window_on(sliding, window if setting(config, "use_sliding_window", bool, False) else 0, fields)

    def write(arch: Architecture) -> dict[str, Any]:
        config: dict[str, Any] = {
            "use_sliding_window": arch.window > 0,
            "sliding_window": arch.window or None,
        }
        if slides and arch.window:
            config["layer_types"] = [
                _SLIDING if n in arch.window_layers else _FULL for n in range(arch.layers)
            ]
            # Older releases know only this key.
            first, last = arch.window_layers[0], arch.window_layers[-1]
            config["max_window_layers"] = last + 1 if arch.experts else first
        return config

    return Derived(("use_sliding_window", "sliding_window", "max_window_layers", "layer_types"), read, write)


def _read_dense_layers(config: Config, fields: Fields) -> Fields:
    listed, step = config.get("mlp_only_layers") or [], setting(config, "decoder_sparse_step", int, 1)
    if not isinstance(listed, list) or not step:
        raise ReloomError("The setting mlp_only_layers must be a list, and decoder_sparse_step positive.")
    return {"dense_layers": tuple(n for n in range(fields["layers"]) if n in listed or (n + 1) % step)}


_EXPERTS: list[Setting] = [
    Key("num_experts", "experts", also="num_local_experts"),
    Key("moe_intermediate_size", "expert_size"),
    Key("norm_topk_prob", "router_normalised", default=False),
    Derived(
        ("mlp_only_layers", "decoder_sparse_step"),
        _read_dense_layers,
        lambda arch: {"mlp_only_layers": list(arch.dense_layers), "decoder_sparse_step": 1},
    ),
]
_LATER_LAYERS_SLIDE = _window(lambda layer, limit: layer >= limit)
_ATTENTION_BIAS = Key("attention_bias", "qkv_bias", "attention_output_bias", default=False)

QWEN2 = decoder_family(
    "qwen2", "Qwen2", [_LATER_LAYERS_SLIDE], defaults={"num_key_value_heads": 32}, qkv_bias=True
)

QWEN3 = decoder_family(
    "qwen3",
    "Qwen3",
    settings=[_LATER_LAYERS_SLIDE, _ATTENTION_BIAS],
    defaults={"num_key_value_heads": 32, "head_dim": 128},
    qk_norm=True,
)

QWEN2_MOE = decoder_family(
    "qwen2_moe",
    "Qwen2Moe",
    settings=[
        *_EXPERTS,
        _window(lambda layer, limit: layer % 2 == 0 and layer < limit),
        Key("num_experts_per_tok", "experts_per_token", default=4),
        Key("shared_expert_intermediate_size", "shared_expert_size"),
        Key("qkv_bias", "qkv_bias", default=True),
    ],
    layer=[
        *within("mlp.shared_expert.", "moe.shared.", MLP),
        Rule("mlp.shared_expert_gate", "moe.shared_gate"),
    ],
    defaults={"num_key_value_heads": 16},
    shared_expert_gate=True,
)

QWEN3_MOE = decoder_family(
    "qwen3_moe",
    "Qwen3Moe",
    settings=[
        *_EXPERTS,
        _window(None),
        _ATTENTION_BIAS,
        Key("num_experts_per_tok", "experts_per_token", default=8),
    ],
    defaults={"num_key_value_heads": 4},
    qk_norm=True,
)
