"""K-EXAONE's prediction layer, which is dense. Megatron-Bridge spells its settings as the Hugging Face config does."""

from typing import Any

from reloom.errors import Unmapped
from reloom.families.tables.windows import FULL, SLIDING
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.structure import Structure

TYPES, _WINDOWS = "mtp_layer_types", "mtp_sliding_windows"


def _read(config: Config, fields: Fields) -> Fields:
    match config.get(TYPES) or [FULL], config.get(_WINDOWS) or [0]:
        case [kind], [size] if kind == (SLIDING if size else FULL):
            window = setting({_WINDOWS: size}, _WINDOWS, int, 0)
            return {"prediction_feed": Mlp, "prediction_window": window, "prediction_rotated": bool(window)}
    raise Unmapped(f"The settings {TYPES} and {_WINDOWS} must agree, and describe one prediction layer.")


def _write(structure: Structure) -> dict[str, Any]:
    window = structure.predicted("window")
    return (
        {TYPES: [SLIDING if window else FULL], _WINDOWS: [window]} if structure["prediction_layers"] else {}
    )


SETTINGS = Derived((TYPES, _WINDOWS), _read, _write)
