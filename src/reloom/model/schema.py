"""Tables of rules between a layout's tensor names and roles, each used in both directions."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from reloom.errors import ReloomError, some
from reloom.model.blocks.base import Block, Slot
from reloom.model.packing import Binding, Pack, Rule
from reloom.model.structure import Structure
from reloom.model.tower import LAYERS, PREDICTIONS

_NUMBER = re.compile(r"(?<=\.)(\d+)(?=\.)")


def within(name: str, role: str, rules: Iterable[Rule], also: Sequence[str] = ()) -> list[Rule]:
    """Gives `rules` with `name` put before their names and `role` before their roles."""
    result = []
    for rule in rules:
        first, *others = [prefix + ending for prefix in (name, *also) for ending in (rule.name, *rule.also)]
        roles = [role + ending for ending in rule.roles]
        packing = roles[0] if isinstance(rule.role, str) else Pack(*roles, per=rule.role.per)
        result.append(replace(rule, name=first, role=packing, also=tuple(others)))
    return result


@dataclass(slots=True)
class _Group:
    """The slots of a block that one rule puts in one tensor, in whichever layer the block stands."""

    rule: Rule
    suffix: str
    counts_predictions: bool
    slots: list[Slot] = field(default_factory=list)
    roles: list[str] = field(default_factory=list)
    turns: int = 1


class Schema:
    keeps_unused = False  # it binds the slots that a model never reads too

    def __init__(self, *rules: Rule) -> None:
        self.rules = rules
        # With its place in the rule. A later rule overrides.
        self._by_role = {role: (rule, place) for rule in rules for place, role in enumerate(rule.roles)}
        self._beginnings = [rule for rule in rules if rule.roles[0].endswith(".")]

    def renamed(self, change: Callable[[str], str]) -> "Schema":
        return Schema(*(replace(r, name=change(r.name), also=tuple(map(change, r.also))) for r in self.rules))

    def spellings(self, role: str) -> list[str]:
        """Gives the native names under which `role` may be stored, the usual one first; none if no rule has it."""
        pieces = _NUMBER.split(role)
        found = self._find("{}".join(pieces[::2]))
        return Binding(found[0], tuple(map(int, pieces[1::2])), found[1], (), ()).spellings if found else []

    def bind(self, structure: Structure, layout: str) -> list[Binding]:
        """Gives each native tensor of a model, once. Refuses roles for which `layout` has no name."""
        if not structure["gated"] and any(rule.if_gated for rule in self.rules):
            return Schema(*(rule for rule in self.rules if not rule.if_gated)).bind(structure, layout)
        grouped: dict[tuple[int, str, bool], tuple[list[_Group], list[str]]] = {}
        bindings, homeless = [], []
        for block, prefix, layer, prediction in structure.sites():
            if (key := (id(block), prefix, prediction is not None)) not in grouped:
                grouped[key] = self._grouped(block, *key[1:])
            (groups, unplaced), numbered = grouped[key], prefix.format(layer)
            homeless += [numbered + role for role in unplaced]
            for group in groups:
                own = (
                    prediction if group.counts_predictions else layer,
                    None if group.rule.joined else group.slots[0].number,
                )
                numbers = tuple([number for number in own if number is not None])
                roles = tuple([numbered + role for role in group.roles])
                if group.counts_predictions and prediction and "{}" not in group.rule.name:
                    homeless += roles  # the name has room for one prediction layer only
                bindings.append(
                    Binding(group.rule, numbers, group.suffix, roles, group.slots, group.turns, layer)
                )
        if homeless:
            raise ReloomError(f"The {layout} layout has no place for {some(homeless)}.")
        return bindings

    def _grouped(self, block: Block, prefix: str, in_prediction: bool) -> tuple[list[_Group], list[str]]:
        """Also gives the roles that no rule has."""
        members: dict[tuple[int, str, int | None], list[tuple[int, Slot]]] = {}
        groups, unplaced = {}, []
        for slot in block.slots():
            if slot.unused and not self.keeps_unused:
                continue
            own = self._find(prefix.replace(LAYERS, PREDICTIONS) + slot.role) if in_prediction else None
            if not (found := own or self._find(prefix + slot.role)):
                unplaced.append(slot.role.format(slot.number))
                continue
            rule, suffix, place = found
            if (
                key := (id(rule), suffix, None if rule.stacked or rule.joined else slot.number)
            ) not in groups:
                groups[key] = _Group(rule, suffix, own is not None)
            members.setdefault(key, []).append((place, slot))
        for key, group in groups.items():
            slots = [slot for _, slot in sorted(members[key], key=lambda m: (m[1].number or 0, m[0]))]
            group.roles = [slot.role.format(slot.number) for slot in slots]
            group.slots = [slot for slot in slots if group.rule.joined or slot.number == slots[0].number]
            if isinstance(group.rule.role, Pack) and len(group.slots) > 1:
                group.turns = group.rule.role.turns(slots[0])
        return list(groups.values()), unplaced

    def _find(self, pattern: str) -> tuple[Rule, str, int] | None:
        """Gives the rule, the suffix of its name, and the role's place in it."""
        if pattern in self._by_role:
            rule, place = self._by_role[pattern]
            return rule, "", place
        module, _, kind = pattern.rpartition(".")
        if module not in self._by_role:
            return self._kept(pattern)
        rule, place = self._by_role[module]
        return rule, rule.suffixes[kind == "bias"], place

    def _kept(self, pattern: str) -> tuple[Rule, str, int] | None:
        """Finds the last rule that names a beginning of it, and keeps the rest."""
        for rule in reversed(self._beginnings):
            if pattern.startswith(rule.roles[0]):
                rest = pattern.removeprefix(rule.roles[0])
                own = replace(
                    rule, name=rule.name + rest, role=pattern, also=tuple(n + rest for n in rule.also)
                )
                self._by_role[pattern] = own, 0
                return own, "", 0
        return None
