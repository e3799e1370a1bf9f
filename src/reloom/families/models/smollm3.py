"""SmolLM3, some of whose layers have no positions."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.models.qwen import ATTENTION_BIAS
from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.windows import FULL, SLIDING, layer_types, window_on
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.layering import per_layer
from reloom.model.structure import Structure


def _read_layers(config: Config, fields: Fields) -> Fields:
    layers, every = (
        fields["layers"],
        setting({"no_rope_layer_interval": 4, **config}, "no_rope_layer_interval", int),
    )
    # It has 1 where there is rope.
    rotated = config.get("no_rope_layers") or [(n + 1) % every for n in range(layers)]
    if not isinstance(rotated, list) or len(rotated) < layers:
        raise ReloomError(f"The setting no_rope_layers must have a 0 or a 1 for each of {layers} layers.")
    window = setting(config, "sliding_window", int, 0) * setting(config, "use_sliding_window", bool, False)
    types = layer_types(config, fields, (FULL, SLIDING), lambda n: FULL if rotated[n] else SLIDING)
    return {"rotated": per_layer(map(bool, rotated[:layers])), **window_on(types, window)}


def _write_layers(structure: Structure) -> dict[str, Any]:
    windows = structure.each("window")
    return {
        "no_rope_layers": list(map(int, structure.each("rotated"))),
        "use_sliding_window": any(windows),
        "sliding_window": max(windows) or None,
        "layer_types": [SLIDING if window else FULL for window in windows],
    }


_KEYS = ("no_rope_layers", "no_rope_layer_interval", "use_sliding_window", "sliding_window", "layer_types")

SMOLLM3 = decoder_family(
    "smollm3",
    "SmolLM3",
    settings=[
        Derived(_KEYS, _read_layers, _write_layers),
        ATTENTION_BIAS,
        Key("mlp_bias", "mlp_bias", default=False),
    ],
    defaults={"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
)
