"""Falcon-H1."""

from typing import Any

from reloom.errors import ReloomError
from reloom.families.models.qwen import ATTENTION_BIAS
from reloom.families.tables import mamba2
from reloom.families.tables.decoder import MLP, decoder_family
from reloom.model.blocks.attention_and_mamba import AttentionAndMamba
from reloom.model.config import Config, Derived, Fields, Key, setting
from reloom.model.packing import Rule
from reloom.model.schema import within

_PLACES = ("embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out")
_SINGLE = [f"{place}_multiplier" for place in _PLACES]
_LISTED = {"mlp_multipliers": 2, "ssm_multipliers": 5}


def _read_multipliers(config: Config, fields: Fields) -> Fields:
    found: dict[str, Any] = {key: setting(config, key, float, 1.0) for key in _SINGLE}
    for key, count in _LISTED.items():
        listed = config.get(key) or [1.0] * count
        if not isinstance(listed, list | tuple) or len(listed) != count:
            raise ReloomError(f"The setting {key} must list {count} numbers.")
        found[key] = [setting({key: value}, key, float, 1.0) for value in listed]
    return {"multipliers": found}


MULTIPLIERS = Derived(
    (*_SINGLE, *_LISTED), _read_multipliers, lambda structure: dict(structure["multipliers"] or {})
)

FALCON_H1 = decoder_family(
    "falcon_h1",
    "FalconH1",
    settings=[*mamba2.FALCON_KEYS, MULTIPLIERS, ATTENTION_BIAS, Key("mlp_bias", "mlp_bias", default=False)],
    layer=[
        *within("mamba.", "attention.mamba.", mamba2.RULES),
        Rule("pre_ff_layernorm", "mlp.norm"),
        *within("feed_forward.", "mlp.", MLP),
    ],
    outside=[Rule("model.final_layernorm", "final_norm")],
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5},
    mixer=AttentionAndMamba,
)
