"""A model family: how Hugging Face names its tensors and spells its settings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from reloom.errors import ReloomError
from reloom.model.blocks.attention import Attention
from reloom.model.blocks.mlp import Mlp
from reloom.model.config import Config, Key, Setting, read_settings, write_settings
from reloom.model.differences import Differences, differences
from reloom.model.packing import Rule
from reloom.model.roles import Part
from reloom.model.rope import with_flat_rope, with_yarn_type
from reloom.model.schema import Schema
from reloom.model.structure import Structure, require_known
from reloom.model.tower import LAYERS, PREDICTIONS

DENSE = {"mixer": Attention, "feed": Mlp}
TEXT_CONFIG = "text_config"


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    prefix: str  # of the base model's tensors, where it has a head
    classes: Mapping[str, set[Part]]  # the parts of each class; the bare model's name ends in `Model`
    fixed: Mapping[str, Any]  # settings that no key can change
    settings: Sequence[Setting]
    schema: Schema
    # For a model that transformers lacks, these are the words of its names, with siblings in their order in memory.
    parameter_order: str = ""
    bare_rules: Sequence[Rule] = ()  # override `schema` where the model has no head
    live_rules: Sequence[Rule] = ()  # override `schema` in a model in memory
    centred: Sequence[str] = ()  # globs of the roles of the norms that are stored less one
    former_classes: Mapping[str, str] = field(default_factory=dict)  # as old configs name one of `classes`
    stale: Sequence[str] = ()  # globs of stored tensors that transformers ignores
    # A whole checkpoint keeps its own names if it has more tensors than the table, or divides one otherwise.
    may_not_fit: bool = False
    copies: Mapping[str, str] = field(default_factory=dict)  # name to role, for each prediction layer
    respelt: Callable[[Config], dict[str, Any]] = (
        with_flat_rope  # a config, in the spelling that `settings` read
    )
    as_written: Callable[[dict[str, Any]], dict[str, Any]] = (
        with_yarn_type  # It respells config.json for older readers.
    )
    # For each `--quantize` that engines load it in, globs of the modules that its published form spares.
    quantised: Mapping[str, Sequence[str]] = field(default_factory=lambda: {"fp8": ()})
    text: "Family | None" = None  # of the language model, in a family that has a vision tower

    def __post_init__(self) -> None:
        require_known(
            [*self.fixed, *(name for row in self.settings if isinstance(row, Key) for name in row.names)]
        )

    @cached_property
    def keys(self) -> set[str]:
        return {key for setting in self.settings for key in setting.keys}

    @cached_property
    def live_schema(self) -> Schema:
        return Schema(*self.schema.rules, *self.live_rules)

    def structure(self, config: Config) -> Structure:
        """Gives what `config` describes. Its `parts` are those of the declared class, until tensors say otherwise."""
        declared = self.declared_class(config) or next(iter(self.classes))
        return Structure.of(
            read_settings(self.settings, self.respelt(config), self.fixed)
            | {"parts": frozenset(self.classes[declared])}
        )

    def config(self, structure: Structure) -> dict[str, Any]:
        """Gives the nearest that this family comes to `structure`; `losses` tells how near that is."""
        return {"model_type": self.model_type} | write_settings(self.settings, structure)

    def losses(self, structure: Structure) -> Differences:
        try:
            nearest = self.structure(self.config(structure))
        except ReloomError as refusal:
            return {"the architecture": (str(refusal), None)}
        told_by_tensors = ["parts", "labels", *["prediction_layers"] * bool(self.prediction_names(0, 0))]
        told_by_tensors += ["tied"] * (structure.kind == "encoder-decoder")
        return differences(structure, nearest.changed(**{name: structure[name] for name in told_by_tensors}))

    def prediction_names(self, layers: int, depth: int) -> list[str]:
        """Gives those of one tensor of a prediction layer, by which it is known to be there."""
        role = "prediction.projection.weight"
        own = self.schema.spellings(PREDICTIONS.format(depth) + role)
        if own and depth and own == self.prediction_names(layers, 0):
            return []
        return own or self.schema.spellings(LAYERS.format(layers + depth) + role)

    def centred_roles(self, structure: Structure) -> frozenset[str]:
        scales = (
            (role for role, slot in structure.slots.items() if slot.is_norm_scale) if self.centred else ()
        )
        return frozenset(role for role in scales if any(fnmatchcase(role, glob) for glob in self.centred))

    def declared_class(self, config: Config) -> str | None:
        names = (self.former_classes.get(name, name) for name in declared_classes(config))
        return next((name for name in names if name in self.classes), None)

    def nearest_class(self, parts: Iterable[Part], config: Config) -> str:
        """Gives the class that loses the fewest heads, then lacks the fewest parts. The declared one wins a tie."""
        held = set(parts)

        def distance(name: str) -> tuple[int, int, int, bool]:
            lost, lacking = held - self.classes[name], self.classes[name] - held
            return len(lost - {"pooler"}), len(lacking), len(lost), name != self.declared_class(config)

        return min(self.classes, key=distance)


def declared_classes(config: Config) -> list[str]:
    names = config.get("architectures")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []
