"""The tensors that a class of transformers has in memory for a config."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, cycle
from typing import Any, NamedTuple

from reloom.families.catalogue.entries import entry, index
from reloom.families.catalogue.formulas import UNKNOWN, Budget, Settings, evaluate
from reloom.families.catalogue.renaming import Renaming
from reloom.model.config import Config
from reloom.model.ledger import MAX_TENSORS

# None stands for a side, or a whole shape, that the catalogue cannot tell.
Sides = tuple[int | None, ...] | None
_ALWAYS_IGNORED = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")
# The first only counts, and the second only masks inputs in training. Published models lack them.
_IDLE: tuple[str, ...] = (r"\.num_batches_tracked$", r"(^|\.)masked_spec_embed$")
_IDLE += (r"^vision_model\.input_conditioner\.",)  # Nemotron Omni removes this from its tower.


@dataclass
class Blueprint:
    name: str
    prefix: str = ""  # of the base model, where the class has a head
    shapes: dict[str, Sides] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)  # The catalogue cannot tell whether these exist.
    unknown: set[str] = field(default_factory=set)  # These modules may have any tensors.
    transposed: set[str] = field(default_factory=set)  # These modules hold matrices as [in, out].
    untrained: set[str] = field(default_factory=set)  # These are buffers, or are made frozen.
    layer_norms: set[str] = field(default_factory=set)  # These modules are torch's LayerNorm.
    orders: dict[str, Any] = field(default_factory=dict)  # These modules list their parts in this order.
    ties: dict[str, str] = field(default_factory=dict)  # from each copy to its original
    may_lack: list[str] = field(default_factory=lambda: list(_IDLE))
    ignored: list[str] = field(default_factory=lambda: list(_ALWAYS_IGNORED))
    renamings: list[Renaming] = field(default_factory=list)

    def knows_nothing_of(self, name: str) -> bool:
        parts = name.split(".")
        return any(".".join(parts[:depth]) in self.unknown for depth in range(len(parts) + 1))

    def parameters(self) -> list[str]:
        """Gives them in the order of `named_parameters`, but with every name of a tied one.

        Those in a module whose order cannot be told are left out.
        """
        seen: dict[str, int] = {}

        def place(name: str) -> Iterator[tuple[bool, int]]:
            parts = name.split(".")
            for depth, part in enumerate(parts):
                order = self.orders.get(".".join(parts[:depth]), [])
                first = seen.setdefault(".".join(parts[: depth + 1]), len(seen))
                last = {each: number - len(order) for number, each in enumerate(order)}
                yield depth + 1 < len(parts), last.get(part, first)  # A module's own parameters come first.

        unordered = tuple(f"{path}.".lstrip(".") for path, o in self.orders.items() if type(o) is not list)
        names = (
            name for name in self.shapes if name not in self.untrained and not name.startswith(unordered)
        )
        return sorted(names, key=lambda name: list(place(name)))


def blueprint(key: str, config: Config, tensors: int = MAX_TENSORS) -> Blueprint:
    builder = _Builder(Blueprint(key.partition(".")[2]))
    builder.add_class(key, _Place("", Settings(config["model_type"], config, Budget(tensors)), {}, False))
    return builder.finished()


class _Place(NamedTuple):
    path: str
    settings: Settings
    variables: Mapping[str, Any]
    is_optional: bool

    def value(self, formula: Any) -> Any:
        return evaluate(formula, self.settings, self.variables)

    def inside(self, name: object) -> str:
        return f"{self.path}.{name}" if self.path else str(name)


class _Builder:
    def __init__(self, made: Blueprint) -> None:
        self.made = made
        self.ties: list[tuple[_Place, Mapping[str, str]]] = []
        # Each set of renamings has a class or type, and a module.
        self.renamed: list[tuple[str, str]] = []

    def add_class(self, key: str, place: _Place) -> None:
        wanted, settings = entry(key)["config"], place.settings
        if wanted != settings.key:  # A class may be for one part of the model, such as its text.
            parts = (settings.get(name) for name in ("text_config", *settings.entry["derived"]))
            settings = next(
                (each for each in parts if isinstance(each, Settings) and each.key == wanted), settings
            )
        self.add(entry(key)["nodes"], place._replace(settings=settings, variables={}), count())

    def add(self, nodes: list[Any], place: _Place, numbers: Iterator[int]) -> bool:
        """Gives False once the numbers of a list's later entries cannot be told."""
        place.settings.budget.spend(len(nodes))
        for node in nodes:
            if not self._add_one(node, place, numbers):
                self.made.unknown.add(place.path)
                return False
        return True

    def _add_one(self, node: list[Any], place: _Place, numbers: Iterator[int]) -> bool:
        match node:
            case ["child", name, inner]:
                if (name := next(numbers) if name is None else place.value(name)) is UNKNOWN:
                    return False
                self.add(inner, place._replace(path=place.inside(name)), count())
            case ["tensor", shape, *marks]:
                self._add_tensor(place, place.value(shape))
                self.made.untrained.update([place.path] if marks else [])
            case ["layer_norm"]:
                self.made.layer_norms.add(place.path)
            case ["order", names]:
                self.made.orders[place.path] = place.value(names)
            case ["when", test, yes, no]:
                if (holds := place.value(["bool", test])) is not UNKNOWN:
                    return self.add(yes if holds else no, place, numbers)
                for inner in (yes, no):
                    self.add(inner, place._replace(is_optional=True), tried := _Counted())
                    if tried.is_used:
                        return False
            case ["each", variable, of, inner]:
                values = place.value(["tuple", of])
                return values is not UNKNOWN and all(
                    self.add(inner, place._replace(variables={**place.variables, variable: each}), numbers)
                    for each in values
                )
            case ["auto", auto, config]:
                settings = place.value(config)
                if not (key := isinstance(settings, Settings) and settings.entry["auto"].get(auto)):
                    return False
                self.add_class(key, place._replace(settings=settings))
            case ["activation", name]:
                if (name := place.value(["str", name])) is UNKNOWN:
                    return False
                for own, shape, is_trained in index()["activations"].get(name, ()):
                    self._add_tensor(place._replace(path=place.inside(own)), shape)
                    self.made.untrained.update([] if is_trained else [place.inside(own)])
            case ["model", *facts]:
                self._add_model(place, *facts)
            case [mark]:
                (self.made.unknown if mark == "open" else self.made.transposed).add(place.path)
        return True

    def _add_tensor(self, place: _Place, shape: Any) -> None:
        sides = tuple(side if type(side) is int else None for side in shape) if type(shape) is list else None
        shapes = self.made.shapes
        shapes[place.path] = sides if shapes.get(place.path, sides) == sides else None
        if place.is_optional:
            self.made.optional.add(place.path)

    def _add_model(self, place: _Place, name: str, prefix: str, config: Any, *facts: Any) -> None:
        made, settings = self.made, place.value(config)
        ties, may_lack, ignored = map(place.value, facts[:3])
        made.prefix = made.prefix if place.path else prefix
        made.may_lack += may_lack if type(may_lack) is list else []
        made.ignored += ignored if type(ignored) is list else []
        is_known = isinstance(settings, Settings)
        is_tied = settings.get("tie_word_embeddings", False) if is_known else UNKNOWN
        # Any name may be a copy if the ties are unknown.
        if ties is not None and (is_tied is UNKNOWN or is_tied):
            self.ties.append((place, ties if type(ties) is dict else {"": "$"}))
        model_type = settings.entry["type"] if is_known else ""
        rows = facts[3] if facts[3] is not None else settings.entry["renamings"] if is_known else None
        names = [name] if facts[3] is not None else [name, model_type]
        if rows is None or any(
            earlier in names and (not path or place.path.startswith(f"{path}."))
            for earlier, path in self.renamed
        ):
            return
        self.renamed += [(each, place.path) for each in names]
        scope = place.path.removeprefix(made.prefix).removeprefix(".")
        starts = ["".join(f"{part}." for part in parts if part) for parts in ((made.prefix, scope), (scope,))]
        made.renamings += [Renaming(**row, starts=starts if place.path else [""]) for row in rows]

    def finished(self) -> Blueprint:
        made = self.made
        made.renamings += [Renaming(**row, starts=[""]) for row in index()["renamings"]]
        for place, ties in self.ties:
            start = place.inside("")
            names = sorted(name.removeprefix(start) for name in made.shapes if name.startswith(start))
            for pair in ties.items():
                copies, originals = ([start + n for n in names if re.match(each, n)] for each in pair)
                made.ties |= zip(copies, cycle(originals), strict=False)
                made.optional.update(() if originals else copies)  # Its original lies in an unknown module.
        return made


class _Counted(Iterator[int]):
    """Tells whether an undecided branch would have taken a number of a list."""

    is_used = False

    def __next__(self) -> int:
        self.is_used = True
        return -1
