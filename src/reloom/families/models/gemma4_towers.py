"""Gemma 4 with its vision tower, and its audio tower if it has one."""

from dataclasses import replace

from reloom.errors import Unmapped
from reloom.families.models.gemma4 import GEMMA4_TEXT
from reloom.families.tables.layer_inputs import BESIDE_TOWERS
from reloom.families.tables.vision import with_vision
from reloom.model.config import Config, Derived, Fields
from reloom.model.packing import Rule


def _require_tower(config: Config, fields: Fields) -> Fields:
    if config.get("vision_config") is None:
        raise Unmapped("It has no vision_config, and so no vision tower.")
    return {}


_FAMILY = with_vision(
    GEMMA4_TEXT,
    "gemma4",
    "Gemma4ForConditionalGeneration",
    "gemma4",
    [Rule(f"{part}.", f"{part}.") for part in ("vision_tower", "embed_vision", "audio_tower", "embed_audio")],
    [BESIDE_TOWERS],
    tied=True,
)
GEMMA4 = replace(_FAMILY, settings=[Derived((), _require_tower), *_FAMILY.settings])
