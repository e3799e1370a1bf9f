"""ERNIE 4.5 with experts, which adds a selection bias to a softmax."""

from typing import Any

from reloom.families.live_names import FUSED_EXPERTS
from reloom.families.tables.decoder import MLP, decoder_family
from reloom.families.tables.mixtures import dense_on, shared_experts
from reloom.model.blocks.experts import Experts
from reloom.model.config import Config, Derived, Fields, Key, Usually, setting
from reloom.model.packing import Rule
from reloom.model.schema import within
from reloom.model.structure import Structure

_FIRST, _LAST, _STEP = "moe_layer_start_index", "moe_layer_end_index", "moe_layer_interval"
_BIAS = "moe_statics.e_score_correction_bias"


def _read_layers(config: Config, fields: Fields) -> Fields:
    layers, first, step = (
        fields["layers"],
        setting(config, _FIRST, int, 1),
        setting({_STEP: 1, **config}, _STEP, int),
    )
    last = layers if config.get(_LAST) == -1 else setting(config, _LAST, int, layers)
    return dense_on([n for n in range(layers) if (n + 1) % step or not first <= n <= last], fields)


def _write_layers(structure: Structure) -> dict[str, Any]:
    sparse = [layer for layer, feed in enumerate(structure.each("feed")) if feed is Experts] or [0]
    return {_FIRST: sparse[0], _LAST: sparse[-1], _STEP: sparse[1] - sparse[0] if sparse[1:] else 1}


# It gives no order of parameters: whether its selection bias is one depends on how it was loaded.
ERNIE4_5_MOE = decoder_family(
    "ernie4_5_moe",
    "Ernie4_5_Moe",
    settings=[
        Key("moe_num_experts", "experts", also="num_experts"),
        Key("moe_k", "experts_per_token", default=6, also="num_experts_per_tok"),
        Key("moe_intermediate_size", "expert_size"),
        shared_experts("moe_num_shared_experts", 2, may_lack=True),
        Derived((_FIRST, _LAST, _STEP), _read_layers, _write_layers),
        Usually("moe_norm_min", 1e-12),
        Usually("use_bias", False, stated=True),
    ],
    layer=[
        Rule(f"mlp.{_BIAS}", "moe.selection.bias", as_row=True, also=(f"mlp.gate.{_BIAS}",)),
        *within("mlp.shared_experts.", "moe.shared.", MLP),
    ],
    live=[*FUSED_EXPERTS, Rule(f"mlp.gate.{_BIAS}", "moe.selection.bias", as_row=True)],
    defaults={"num_key_value_heads": 4, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"rope_theta": 5e5, "tie_word_embeddings": True},
    rope_interleaved=True,
    router_normalised=True,
    router_selection_bias=True,
)
