"""Between a structure and the keys of a model's file and of its projector's."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reloom.containers.gguf import as_read
from reloom.errors import ReloomError
from reloom.layouts.gguf.architecture import HAS, HINT, Architecture, Table, within_layer
from reloom.layouts.gguf.tables import ARCHITECTURES, rope
from reloom.layouts.gguf.tables.projectors import PROJECTORS, Projector
from reloom.model.config import Config, Fields, setting, write_settings
from reloom.model.packing import Binding
from reloom.model.schema import Schema
from reloom.model.structure import Structure
from reloom.model.tokens import mapping
from reloom.model.vision_settings import vision_settings

ARCHITECTURE = "general.architecture"
OF_TOWER = "clip.vision."

_UNPREFIXED = (HAS, HINT, "tokenizer.", *rope.TENSORS)
_PROJECTOR, _LINKS = "clip.projector_type", HINT + "vision"
# llama.cpp refuses a file in which one of these is an integer.
_FRACTIONAL = re.compile("(epsilon|freq_base|freq_base_swa|scale|softcapping)$")
_LONGEST_SETTING = 1 << 14  # items; longer arrays are the tokenizer's


@dataclass(frozen=True)
class Keys:
    """The keys of both files. Beside the model's own are its tensors of settings, and what `HAS` says of the rest."""

    text: Mapping[str, Any]
    tower: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, structure: Structure, architecture: Architecture) -> "Keys":
        name, rows = architecture.name, write_settings(architecture.settings, structure)
        rows |= {key: float(value) for key, value in rows.items() if _FRACTIONAL.search(key)}
        text = {key if key.startswith(_UNPREFIXED) else f"{name}.{key}": value for key, value in rows.items()}
        tower = _tower_keys(structure, name) if structure["vision"] else {}
        return cls({ARCHITECTURE: name, **text}, tower)

    def having(self, names: Iterable[str]) -> "Keys":
        present = {HAS + own: True for name in names for own in (name, within_layer(name))}
        return replace(self, text={**self.text, **present})

    @property
    def architecture(self) -> Architecture:
        name = self.text.get(ARCHITECTURE)
        if not isinstance(name, str) or name not in ARCHITECTURES:
            raise ReloomError(
                f"The GGUF file's architecture is {name!s:.40}. reloom reads: {', '.join(sorted(ARCHITECTURES))}."
            )
        return ARCHITECTURES[name]

    @property
    def projector(self) -> Projector:
        name, text = self.tower.get(_PROJECTOR), self.architecture.name
        if not isinstance(name, str) or name not in PROJECTORS or text not in PROJECTORS[name].towers:
            raise ReloomError(
                f"reloom reads no projector of the type {name!s:.40} for a {text}. Name the model's own file."
            )
        return PROJECTORS[name]

    def structure(self) -> Structure:
        """Gives what llama.cpp computes."""
        fields = self.architecture.fields(_plain(self.text, f"{self.architecture.name}."))
        return Structure.of(fields | (self._tower_fields() if self.tower else {}))

    def _tower_fields(self) -> Fields:
        keys, projector = _plain(self.tower, OF_TOWER), self.projector
        own = {name: setting(keys, key, int) for name, key in projector.sizes.items()} | projector.read(keys)
        with suppress(ValueError, RecursionError):
            own |= _idle(mapping(json.loads(setting(keys, _LINKS, str, ""))))
        return vision_settings(projector.towers[self.architecture.name], own | {"vision_config": own})

    def bindings(self, structure: Structure) -> list[tuple[Table, list[Binding]]]:
        """Gives the model's table and what it places, and then the projector's."""
        tables: list[Table] = [self.architecture, *([self.projector] if self.tower else [])]
        bindings = Schema(*(rule for table in tables for rule in table.schema.rules)).bind(structure, "gguf")
        for binding in bindings:
            if binding.name.startswith("v.deepstack."):  # Each bears the number of the layer that it reads.
                binding.numbers = (
                    structure["vision_config"]["deepstack_visual_indexes"][binding.numbers[0]],
                )
        return [
            (table, [each for each in bindings if each.name.startswith(("v.", "mm.")) == bool(number)])
            for number, table in enumerate(tables)
        ]


def _plain(keys: Mapping[str, Any], prefix: str) -> Config:
    """Gives the keys as a file gives them back, without `prefix`, and with lists for arrays."""
    return {
        key.removeprefix(prefix): [*map(as_read, value)] if isinstance(value, np.ndarray) else as_read(value)
        for key, value in keys.items()
        if not isinstance(value, np.ndarray | list) or len(value) <= _LONGEST_SETTING
    }


def _idle(settings: Config) -> dict[str, Any]:
    """llama.cpp finds an image's place by a marker in the text, and takes no video."""
    return {key: value for key, value in settings.items() if "_token_i" in key or key == "tokens_per_second"}


def _tower_keys(structure: Structure, architecture: str) -> dict[str, Any]:
    fitting = (each for each in PROJECTORS.values() if each.towers.get(architecture) == structure["vision"])
    if (projector := next(fitting, None)) is None:
        raise ReloomError(
            f"reloom writes no projector for the {structure['vision']} tower. "
            "`reloom edit SRC DST --text-only --to gguf` writes the language model alone."
        )
    own = {**structure["vision_config"], **structure["vision_links"]}
    if own["hidden_size"] == own["intermediate_size"] and projector.may_be_swapped:
        raise ReloomError("llama.cpp would swap the two matrices of this tower's MLP, since they are square.")
    keys = {"projection_dim": structure["hidden_size"]} | {
        key: own[name] for name, key in projector.sizes.items()
    }
    return {
        ARCHITECTURE: "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        _PROJECTOR: projector.name,
        f"clip.use_{projector.activation}": True,
        **{OF_TOWER + key: value for key, value in (keys | projector.write(own)).items()},
        _LINKS: json.dumps(_idle(own)),
    }
