"""One section of an experiment's config, of which every key is mapped, known to be harmless, or refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from reloom.errors import ReloomError, Unmapped
from reloom.model.config import T, setting

CLASS = "_CLASS_"


@dataclass(frozen=True)
class Keys:
    """The keys of one of OLMo-core's config classes."""

    of: str  # the class, named from `olmo_core` on
    mapped: str = ""
    harmless: str = ""  # They choose kernels, precisions or first weights, or act only in training.
    usual: Mapping[str, tuple[Any, ...]] | None = None  # Any value but these, or none, is refused.

    def written(self, **values: Any) -> dict[str, Any]:
        return {key: value for key, value in values.items() if value is not None} | {CLASS: self.class_name}

    @property
    def class_name(self) -> str:
        return f"olmo_core.{self.of}"

    @property
    def known(self) -> set[str]:
        return {*self.mapped.split(), *self.harmless.split(), *(self.usual or ())}


class Section:
    """A null is an absent key, as it is to OLMo-core."""

    def __init__(self, content: Any, path: str) -> None:
        if not isinstance(content, dict):
            raise ReloomError(f"In OLMo-core's config, {path} is missing or is not a mapping.")
        self.path = path
        self.values: dict[str, Any] = {key: value for key, value in content.items() if value is not None}

    @property
    def class_name(self) -> str:
        return str(self.values.get(CLASS, "")).rpartition(".")[2]

    def held_to(self, keys: Keys) -> "Section":
        # A subclass may build anything from the same keys.
        if self.class_name not in ("", keys.of.rpartition(".")[2]):
            raise self.refusal(CLASS)
        for key, usual in (keys.usual or {}).items():
            if key in self.values and self.values[key] not in usual:
                raise self.refusal(key)
        for key in sorted(self.values.keys() - keys.known - {CLASS}):
            raise Unmapped(
                f"OLMo-core's config has {self.path}.{key:.80}, whose effect reloom does not know."
            )
        return self

    def inner(self, key: str) -> "Section":
        return Section(self.values.get(key), f"{self.path}.{key}")

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        name = f"{self.path}.{key}"
        if default is None and key not in self.values:
            raise ReloomError(f"OLMo-core's config lacks {name}.")
        return setting({name: self.values.get(key)}, name, kind, default)

    def positive(self, key: str, kind: type[T], default: T) -> T:
        return self.get(key, kind) if key in self.values else default

    def choice(self, key: str, meanings: Mapping[str, Any], default: str) -> Any:
        if (word := self.get(key, str, default)) not in meanings:
            raise self.refusal(key, word)
        return meanings[word]

    def require_false(self, key: str) -> None:
        """OLMo-core gives a module a bias unless it is told not to."""
        if self.get(key, bool, True):
            raise self.refusal(key, True)

    def refusal(self, key: str, default: Any = None) -> Unmapped:
        value = self.values.get(key, default)
        shown = "set" if isinstance(value, dict) else f"{value!r:.80}"
        return Unmapped(
            f"In OLMo-core's config, {self.path}.{key} is {shown}, which reloom has no counterpart for."
        )
