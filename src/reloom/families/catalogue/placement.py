"""Where `from_pretrained` would put each of a checkpoint's tensors, and what it would then lack."""

import re
from collections.abc import Mapping
from functools import cached_property

from reloom.errors import some
from reloom.families.catalogue.blueprint import Blueprint, Sides
from reloom.families.catalogue.rearranging import Group
from reloom.families.catalogue.renaming import Renaming
from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import FLOAT32
from reloom.tensor.lazy import Tensor, Zeros

POOLER = re.compile(r"(^|\.)pooler\.")
# These classes, like a bare model, may lack a pooler: none of their other outputs passes through it.
_WITHOUT_POOLING = ("EncoderDecoderModel", "ForMaskedLM", "ForTokenClassification")
_NUMBERS = re.compile(r"(?<![^.])([0-9]{1,9})(?![^.])")


class Placement:
    def __init__(self, blueprint: Blueprint, tensors: Mapping[str, Tensor]) -> None:
        self.blueprint, self.tensors = blueprint, tensors
        self.stored: dict[str, str] = {}  # from the name in memory, of each tensor that is only renamed
        self.groups: dict[str, Group] = {}  # by the first name that each makes
        self.unchecked: list[str] = []  # These lie where the catalogue cannot tell what the model has.
        self.extra: list[str] = []  # The model has no place for these, and transformers would warn of them.
        self._active: set[Renaming] = set()
        ignored = re.compile("|".join(blueprint.ignored))
        for name in sorted(tensors, key=_in_natural_order):
            live, renaming, source = self.in_memory(name)
            if live not in blueprint.shapes:
                if any(map(blueprint.knows_nothing_of, (live, f"{blueprint.prefix}.{live}"))):
                    self.unchecked.append(name)
                elif not ignored.search(live):
                    self.extra.append(name)
            elif renaming:
                self._group(live, renaming).sources.setdefault(source, []).append(name)
            elif self.stored.setdefault(live, name) != name:
                self.extra.append(name)

    def in_memory(self, name: str) -> tuple[str, Renaming | None, int]:
        """Also gives the renaming that rearranges its values, if one does, and which of its patterns matched."""
        live, rearranging, source = name, None, 0
        for renaming in self._renamings:
            if found := renaming.applied(live, self._active):
                live = found[0]
                if renaming.operations:
                    rearranging, source = renaming, found[1]
                    break
        shapes = self.blueprint.shapes
        if (live := self._prefixed(live)) not in shapes and name in shapes:
            return self._prefixed(name), None, 0
        return live, rearranging, source

    @cached_property
    def _renamings(self) -> list[Renaming]:
        return sorted(self.blueprint.renamings, key=lambda renaming: bool(renaming.operations))

    def _prefixed(self, name: str) -> str:
        start = f"{self.blueprint.prefix}."
        spellings = (name.startswith(start) and name.removeprefix(start), start + name)
        return next((each for each in spellings if each and each in self.blueprint.shapes), name)

    def _group(self, live: str, renaming: Renaming) -> Group:
        if live not in self.groups:
            start, found, end = live.rpartition(renaming.targets[0])
            names = [start + target + end for target in renaming.targets] if found else [live]
            self.groups[live] = Group(renaming, {name: self.blueprint.shapes.get(name) for name in names})
        return self.groups[live]

    @cached_property
    def absent(self) -> list[str]:
        """Gives the names in memory that nothing fills, not even through a tie."""
        held = {*self.stored, *(name for group in self.groups.values() for name in group.shapes)}
        held = set(map(self.original, held))
        return [name for name in self.blueprint.shapes if self.original(name) not in held]

    def original(self, name: str) -> str:
        for _ in range(4):  # A copy's original may be a copy too.
            name = self.blueprint.ties.get(name, name)
        return name

    @cached_property
    def missing(self) -> list[str]:
        blueprint, idle = self.blueprint, list(self.blueprint.may_lack)
        passes_it_by = not self.has_head or blueprint.name.endswith(_WITHOUT_POOLING)
        if passes_it_by and not any(POOLER.search(name) for name in self.stored):
            idle.append(POOLER.pattern if blueprint.name.endswith(_WITHOUT_POOLING) else r"^pooler\.")
        pattern = re.compile("|".join(idle))
        return [name for name in self.absent if name not in blueprint.optional and not pattern.search(name)]

    @cached_property
    def has_head(self) -> bool:
        return any(name.startswith(f"{self.blueprint.prefix}.") for name in self.blueprint.shapes)

    @cached_property
    def misshapen(self) -> list[str]:
        """Gives a sentence for each."""
        pairs = [
            (name, self.tensors[name].shape, self.blueprint.shapes[live])
            for live, name in self.stored.items()
        ]
        found = []
        for group in (group for group in self.groups.values() if group.knows_shapes):
            try:
                _require_numbered(group)
                made, _ = group.rearranged(
                    {name: Zeros(self.tensors[name].shape, FLOAT32) for name in group.stored}
                )
            except ValueError:
                found.append(
                    f"{some(group.stored, 3)} do not make up {some(group.shapes)}: one is missing or cut."
                )
                continue
            source = f"made from {some(group.stored, 2)}"
            pairs += [(f"{name}, {source},", made[name].shape, sides) for name, sides in group.shapes.items()]
        return found + [
            f"{name} has the shape {list(shape)}, but the settings imply {list(sides or ())}."
            for name, shape, sides in pairs
            if not _fits(shape, sides)
        ]

    @property
    def is_whole(self) -> bool:
        return not self.missing and not self.misshapen

    @property
    def is_certain(self) -> bool:
        """Tells whether the catalogue gave every name and every side, and the checkpoint has each of them and no
        other."""
        is_vague = any(sides is None or None in sides for sides in self.blueprint.shapes.values())
        return self.is_whole and not (is_vague or self.absent or self.unchecked or self.extra)

    @property
    def unrenamed(self) -> int:
        return sum(live == name for live, name in self.stored.items())


def _fits(shape: Shape, sides: Sides) -> bool:
    return sides is None or (
        len(sides) == len(shape) and all(side in (None, own) for side, own in zip(sides, shape, strict=True))
    )


def _in_natural_order(name: str) -> str:
    return _NUMBERS.sub(lambda number: number[0].zfill(9), name)


def _require_numbered(group: Group) -> None:
    """transformers stacks whatever it finds, so an expert under another's number would move the rest."""
    for names in (names for names in group.sources.values() if len(names) > 1):
        numbers = zip(*(_NUMBERS.findall(name) for name in names), strict=True)
        counted = tuple(map(str, range(len(names))))
        if [column for column in numbers if len(set(column)) > 1] not in ([], [counted]):
            raise ValueError
