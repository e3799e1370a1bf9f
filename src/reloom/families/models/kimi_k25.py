"""Kimi K2.5 and K2.6, which join a vision tower to Kimi K2."""

from dataclasses import replace
from typing import Any

from reloom.errors import Unmapped
from reloom.families.models.kimi_k2 import KIMI_K2
from reloom.families.tables import moon_vit
from reloom.families.tables.vision import OLDER_NAMES, with_vision
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.packing import Rule
from reloom.model.schema import Schema
from reloom.model.structure import Structure


def _require_kimi(config: Config, fields: Fields) -> Fields:
    if (model_type := setting(config, "model_type", str, "kimi_k2")) not in ("kimi_k2", "deepseek_v3"):
        raise Unmapped(f"reloom has no table for Kimi K2.5 with a language model of the type {model_type}.")
    return {}


_JOINED = with_vision(
    KIMI_K2,
    "kimi_k25",
    "KimiK25ForConditionalGeneration",  # Engines and Megatron-Bridge know only this published name.
    "moon",
    moon_vit.NAMES,
    [Derived((), _require_kimi)],
    live=moon_vit.LIVE,
    stored=OLDER_NAMES,
    tied=True,
)
[_ROW] = _JOINED.settings


def _write(structure: Structure) -> dict[str, Any]:
    return moon_vit.as_published(_ROW.write(structure), structure["hidden_size"])


def _also_as_saved(rule: Rule) -> Rule:
    """transformers 5.27 saves these under other names than it was given, and reads either."""
    saved = rule.name.replace(".model.layers.", ".model.blocks.")
    saved = saved.replace(".patch_embed.proj", ".encoder.patch_embed.proj")
    return replace(rule, also=tuple(dict.fromkeys((*rule.also, saved))))


KIMI_K25 = replace(
    _JOINED,
    schema=Schema(*map(_also_as_saved, _JOINED.schema.rules)),
    classes={**_JOINED.classes, "Kimi_K25ForConditionalGeneration": {"lm_head"}},
    settings=[Derived((*_ROW.keys, "media_placeholder_token_id"), _ROW.read, _write)],
    respelt=lambda config: _JOINED.respelt(moon_vit.in_both_spellings(config)),
)
