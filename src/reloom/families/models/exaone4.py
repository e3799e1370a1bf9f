"""EXAONE 4, which norms the output of each block and not its input."""

from typing import Any

from reloom.errors import Unmapped
from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.windows import FULL, SLIDING, layer_types, window_on
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.layering import per_layer
from reloom.model.packing import Rule
from reloom.model.structure import Structure

_PERIOD = "sliding_window_pattern"
DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5}


def _read_layers(config: Config, fields: Fields) -> Fields:
    """In a model that has a window, the layers without one have no positions."""

    def usual(layer: int) -> str:
        return SLIDING if window and (layer + 1) % setting({_PERIOD: 4, **config}, _PERIOD, int) else FULL

    window = setting({"sliding_window": 4096, **config}, "sliding_window", int, 0)
    types = layer_types(config, fields, (FULL, SLIDING), usual)
    found = window_on(types, window) | {"rotated": per_layer(not window or kind == SLIDING for kind in types)}
    if config.get("sliding_windows") not in (None, [window * (kind == SLIDING) for kind in types]):
        raise Unmapped(
            "transformers ignores sliding_windows, which disagrees with layer_types or sliding_window."
        )
    return found


def _write_layers(structure: Structure) -> dict[str, Any]:
    windows = structure.each("window")
    kinds = "".join("L" if window else "G" for window in windows)
    period = next(size for size in range(1, len(kinds) + 1) if kinds.startswith(kinds[size:]))
    return {
        _PERIOD: kinds[:period] if any(windows) else None,  # SGLang and mlx-lm read this alone.
        "sliding_window": max(windows) or (None if any(structure.each("rotated")) else 4096),
        "layer_types": [SLIDING if window else FULL for window in windows],
    }


LAYERS = Derived(("sliding_window", "sliding_windows", _PERIOD, "layer_types"), _read_layers, _write_layers)

EXAONE4 = decoder_family(
    "exaone4",
    "Exaone4",
    [LAYERS],
    [
        Rule("post_attention_layernorm", "attention.output_norm"),
        Rule("post_feedforward_layernorm", "mlp.output_norm"),
    ],
    DEFAULTS,
    qk_norm=True,
    input_norms=False,
    output_norms=True,
)
