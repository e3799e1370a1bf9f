"""A model family: how Hugging Face names its tensors and spells its settings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reloom.errors import ReloomError
from reloom.model.architecture import Architecture, Part
from reloom.model.config import Config, Setting, validated
from reloom.model.schema import Rule, Schema


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    prefix: str  # of the base model's tensors, where it has a head
    classes: Mapping[str, set[Part]]  # the parts of each class; the bare model's name ends in `Model`
    fixed: Mapping[str, Any]  # fields that no key can change
    settings: Sequence[Setting]
    schema: Schema
    bare_rules: Sequence[Rule] = ()  # override `schema` where the model has no head
    former_classes: Mapping[str, str] = field(default_factory=dict)  # as old configs name one of `classes`
    stale: Sequence[str] = ()  # globs of stored tensors that transformers ignores
    copies: Mapping[str, str] = field(default_factory=dict)  # name to role, for each prediction layer

    @property
    def keys(self) -> set[str]:
        return {key for setting in self.settings for key in setting.keys}

    def architecture(self, config: Config) -> Architecture:
        """What `config` describes. Its `parts` are those of the declared class, until tensors say otherwise."""
        fields = dict(self.fixed)
        for setting in self.settings:
            fields |= setting.read(config, fields)
        declared = self.declared_class(config) or next(iter(self.classes))
        return validated(Architecture(**fields, parts=frozenset(self.classes[declared])))

    def config(self, arch: Architecture) -> dict[str, Any]:
        """The nearest that this family comes to `arch`; `losses` tells how near that is."""
        config: dict[str, Any] = {"model_type": self.model_type}
        for setting in self.settings:
            config |= setting.write(arch)
        return config

    def losses(self, arch: Architecture) -> dict[str, tuple[Any, Any]]:
        try:
            nearest = self.architecture(self.config(arch))
        except ReloomError as refusal:
            return {"the architecture": (str(refusal), None)}
        return arch.differences(replace(nearest, parts=arch.parts, labels=arch.labels))

    def declared_class(self, config: Config) -> str | None:
        names = (self.former_classes.get(name, name) for name in declared_classes(config))
        return next((name for name in names if name in self.classes), None)

    def nearest_class(self, parts: Iterable[Part], config: Config) -> str:
        """The class that loses the fewest heads, then lacks the fewest parts. The declared one wins a tie."""
        held = set(parts)

        def distance(name: str) -> tuple[int, int, int, bool]:
            lost, lacking = held - self.classes[name], self.classes[name] - held
            return len(lost - {"pooler"}), len(lacking), len(lost), name != self.declared_class(config)

        return min(self.classes, key=distance)


def declared_classes(config: Config) -> list[str]:
    names = config.get("architectures")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []
