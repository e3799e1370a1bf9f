"""What reloom has to say of a conversion: notes, changes and differences. No logic reads their text."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from reloom.errors import ReloomError
from reloom.model.deferred import import_deferred

DIFFERENCES: dict[str, "Difference"] = {}


@dataclass(frozen=True)
class Difference:
    """A way in which an output would, or might, not be the source's model. Each is declared where it is found."""

    name: str  # Scripts pass it to `--accept`, so it never changes.
    means: str  # This and the remedy are the row of docs/differences.md.
    remedy: str

    def __post_init__(self) -> None:
        DIFFERENCES[self.name] = self


@dataclass(frozen=True)
class Change:
    text: str
    measured: Callable[[], str | None] = lambda: None  # It replaces `text` once every value is written.


@dataclass
class Remarks:
    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    differences: list[tuple[Difference, str]] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # name to reason
    facts: dict[str, Any] = field(default_factory=dict)  # sharding, iteration and such, as JSON values

    def note(self, *texts: str) -> None:
        """Tells of nothing wrong: the output is the source's model."""
        self.notes += texts

    def change(self, text: str, measured: Callable[[], str | None] = lambda: None) -> None:
        """Records what was done to the values."""
        self.changes.append(Change(text, measured))

    def differ(self, kind: Difference, *texts: str) -> None:
        """Refuses the output unless `kind` is accepted. Each text names the cause, and any flag that settles it."""
        self.differences += [(kind, text) for text in texts]

    def withdraw(self, kind: Difference) -> bool:
        """Takes back what reading found, for a target that it does not apply to. Tells whether there was any."""
        found, self.differences = self.differences, [each for each in self.differences if each[0] != kind]
        return len(found) > len(self.differences)

    def include(self, other: "Remarks") -> "Remarks":
        self.notes += other.notes
        self.changes += other.changes
        self.differences += other.differences
        self.dropped |= other.dropped
        self.facts = other.facts | self.facts
        return self

    def copy(self) -> "Remarks":
        return Remarks().include(self)

    @property
    def warnings(self) -> list[str]:
        return list(
            dict.fromkeys([*(f"{text} [{kind.name}]" for kind, text in self.differences), *self.notes])
        )

    def require_accepted(self, accept: Collection[str]) -> None:
        if found := dict.fromkeys(
            (kind.name, text) for kind, text in self.differences if kind.name not in accept
        ):
            names = list(dict.fromkeys(name for name, _ in found))
            raise ReloomError(
                "The result would not be the source's model, or reloom cannot know that it would."
                + "".join(f"\n{name}: {text}" for name, text in found)
                + f"\nTo take that knowingly, add {' '.join(f'--accept {name}' for name in names)}.",
                code="differs",
                accept=names,
            )


def accepted_names(given: Iterable[str]) -> frozenset[str]:
    names = frozenset([given] if isinstance(given, str) else given)
    if names - DIFFERENCES.keys():
        import_deferred()
    for name in sorted(names - DIFFERENCES.keys()):
        raise ReloomError(
            f"--accept {name} names no difference. There are: {', '.join(sorted(DIFFERENCES))}.", code="usage"
        )
    return names
