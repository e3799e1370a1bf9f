"""Mistral 3, which joins a vision tower to Mistral or to Ministral 3."""

from dataclasses import replace
from typing import Any

from reloom.errors import Unmapped
from reloom.families.models.ministral3 import DEFAULTS, GROWTH
from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.vision import OLDER_NAMES, with_vision
from reloom.families.tables.windows import window_on_every_layer
from reloom.model.config import Config, Derived, Fields, Usually, setting
from reloom.model.packing import Rule
from reloom.model.rope import with_flat_rope, with_rope_parameters
from reloom.model.structure import Structure


def _read_type(config: Config, fields: Fields) -> Fields:
    model_type = setting(config, "model_type", str, "mistral")
    if model_type not in ("mistral", "ministral3"):
        raise Unmapped(f"reloom has no table for Mistral 3 with a language model of the type {model_type}.")
    return GROWTH.read(config, fields) if model_type == "ministral3" else {}


def _write_type(structure: Structure) -> dict[str, Any]:
    has_growth = structure["query_growth"]
    return (
        {"model_type": "ministral3", **GROWTH.write(structure)} if has_growth else {"model_type": "mistral"}
    )


def _with_defaults(config: Config) -> dict[str, Any]:
    is_ministral = config.get("model_type") == "ministral3"
    return with_flat_rope({**(DEFAULTS | {"sliding_window": None} if is_ministral else {}), **config})


_TEXT = decoder_family(
    "mistral",
    "",
    [window_on_every_layer(4096), Usually("layer_types"), Derived(("model_type",), _read_type, _write_type)],
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072},
)

MISTRAL3 = with_vision(
    replace(_TEXT, respelt=_with_defaults, as_written=with_rope_parameters),
    "mistral3",
    "Mistral3ForConditionalGeneration",
    "pixtral",
    [Rule("vision_tower.", "tower."), Rule("multi_modal_projector.", "projector.")],
    stored=OLDER_NAMES,
    tied=True,
)
