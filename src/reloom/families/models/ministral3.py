"""Ministral 3, whose queries may grow with their position."""

from dataclasses import replace
from typing import Any

from reloom.families.tables.decoder import decoder_family
from reloom.families.tables.windows import window_on_every_layer
from reloom.model.config import Config, Derived, Fields, Usually, setting
from reloom.model.rope import with_rope_parameters
from reloom.model.structure import Structure

_BETA, _SPAN = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "factor": 16.0, _SPAN: 16384, "mscale": 1.0, "mscale_all_dim": 1.0, _BETA: 0.1}
DEFAULTS = {"head_dim": 128, "max_position_embeddings": 262144, "rms_norm_eps": 1e-5}


def _read_growth(config: Config, fields: Fields) -> Fields:
    scaling = dict(fields.get("rope_scaling") or {})
    growth = setting(scaling, _BETA, float, 0.0 if _BETA in scaling else None)
    span = setting(scaling, _SPAN, int)
    del scaling[_BETA]
    return {"query_growth": growth, "query_growth_span": span if growth else 0, "rope_scaling": scaling}


def _write_growth(structure: Structure) -> dict[str, Any]:
    growth = structure["query_growth"]
    for_vllm = {"beta": growth, _SPAN: structure["query_growth_span"]} if growth else None
    return {"rope_scaling": {**(structure["rope_scaling"] or {}), _BETA: growth}, "llama_4_scaling": for_vllm}


def _read_theta(config: Config, fields: Fields) -> Fields:
    """transformers' default YaRN comes with its own."""
    return {"rope_theta": setting(config, "rope_theta", float) if config.get("rope_scaling") else 1e6}


GROWTH = Derived((), _read_growth, _write_growth)

_FAMILY = decoder_family(
    "ministral3",
    "Ministral3",
    [window_on_every_layer(), Usually("layer_types"), GROWTH, Derived((), _read_theta)],
    defaults=DEFAULTS | {"num_key_value_heads": 8, "rope_scaling": _YARN},
)
MINISTRAL3 = replace(_FAMILY, as_written=with_rope_parameters)
