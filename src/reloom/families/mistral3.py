"""Mistral 3, which joins a vision tower to Mistral or to Ministral 3."""

from dataclasses import replace
from typing import Any

from reloom.errors import ReloomError
from reloom.families.decoder import decoder_family
from reloom.families.vision import with_vision
from reloom.families.windows import window_on_every_layer
from reloom.model.config import Config, Derived, Fields, Usually, setting
from reloom.model.packing import Rule
from reloom.model.rope import with_flat_rope
from reloom.model.structure import Structure

_BETA, _SPAN = "llama_4_scaling_beta", "original_max_position_embeddings"


def _read_growth(config: Config, fields: Fields) -> Fields:
    model_type, scaling = (
        setting(config, "model_type", str, "mistral"),
        dict(fields.get("rope_scaling") or {}),
    )
    if model_type not in ("mistral", "ministral3"):
        raise ReloomError(
            f"reloom has no table for Mistral 3 with a language model of the type {model_type}."
        )
    if model_type == "mistral":
        return {}
    growth, span = setting(scaling, _BETA, float), setting(scaling, _SPAN, int)
    del scaling[_BETA]
    return {"query_growth": growth, "query_growth_span": span, "rope_scaling": scaling}


def _write_growth(structure: Structure) -> dict[str, Any]:
    if not (growth := structure["query_growth"]):
        return {"model_type": "mistral"}
    return {"model_type": "ministral3", "rope_scaling": {**(structure["rope_scaling"] or {}), _BETA: growth}}


def _with_defaults(config: Config) -> dict[str, Any]:
    """Those in which the two language models differ."""
    ministral = {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    return with_flat_rope({**(ministral if config.get("model_type") == "ministral3" else {}), **config})


_TEXT = decoder_family(
    "mistral",
    "",
    [
        window_on_every_layer(4096),
        Usually("layer_types"),
        Derived(("model_type",), _read_growth, _write_growth),
    ],
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072},
)

MISTRAL3 = with_vision(
    replace(_TEXT, respelt=_with_defaults),
    "mistral3",
    "Mistral3ForConditionalGeneration",
    "pixtral",
    [Rule("vision_tower.", "tower."), Rule("multi_modal_projector.", "projector.")],
    stored={
        "model.language_model.": "language_model.model.",
        "lm_head": "language_model.lm_head",
        "model.": "",
    },
    tied=True,
)
