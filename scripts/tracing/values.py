"""The values that a constructor handles when its config is left open, and the conditions under which it runs."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, groupby

_LARGEST = 600  # A formula of more terms is given up as unknown.
_MOST_ALTERNATIVES = 12  # Beyond these, plain values are joined in one formula.
_MOST_STEPS = 12_000
_KEEP_UNKNOWNS = {"if", "and", "or", "list", "dict", "each", "with", "attr", "sides", "section", "unknown"}
MISSING = object()  # This is the value of a name on a path that never assigned it.


class Raises(Exception):
    """The constructor raises on this path, so no checkpoint has such a config."""


class TooLong(BaseException):
    """Following the class takes too many steps. It passes the handlers that give up a single statement."""


class Formula:
    """A value in terms of the config. Equal formulas are one object."""

    __slots__ = ("arguments", "operation", "size")

    def __init__(self, operation, arguments):
        self.operation, self.arguments = operation, arguments
        self.size = 1 + sum(getattr(argument, "size", 1) for argument in arguments)


@dataclass(eq=False)
class Choice:
    test: Formula
    yes: object
    no: object

    def __post_init__(self):
        sides = (self.yes, self.no)
        self.alternatives = sum(side.alternatives if isinstance(side, Choice) else 1 for side in sides)
        self.is_plain = all(
            side.is_plain
            if isinstance(side, Choice)
            else isinstance(side, Formula | int | float | str | None)
            for side in sides
        )


@dataclass(eq=False)
class When:
    test: Formula
    holds: bool


@dataclass(eq=False)
class Each:
    variable: str
    of: object


class Trace:
    """The state of following one class."""

    def __init__(self):
        self.start()

    def start(self):
        self.path = ()  # the `When` and `Each` that enclose the running statement
        self.formulas, self.numbers, self.variables, self.depth = {}, count(), count(), 0
        self.assigned = {}  # what the code has assigned to the attributes of each config
        self.config_classes, self.steps = {}, 0


now = Trace()


@dataclass(eq=False)
class Items:
    """A list. Each entry has the part of the path that it was appended under."""

    entries: list = field(default_factory=list)
    born: tuple = field(default_factory=lambda: now.path)

    def append(self, value):
        self.entries.append((since(self.born), value))

    @property
    def is_fixed(self):
        return not any(path for path, _ in self.entries)


@dataclass(eq=False)
class Instance:
    kind: type
    attributes: dict = field(default_factory=dict)
    children: Items = field(
        default_factory=Items
    )  # pairs of a name, or None for the next number, and a value
    registered: Items = field(
        default_factory=Items
    )  # the attributes, each time that torch would list one anew
    born: tuple = field(default_factory=lambda: now.path)
    is_open: bool = False  # It may have tensors that were not followed.
    is_doubtful: bool = False  # It may lack tensors that were followed.
    activation: object = None  # It is the activation of this name, of which a few have tensors.
    chosen: tuple = ()  # An Auto class and its config, if that decides what this is.


@dataclass(eq=False)
class Array:
    shape: object
    is_stored: bool = False
    is_trained: bool = True  # Buffers and frozen parameters are not.


def items(values):
    return Items([((), value) for value in values])


def since(born):
    return tuple(step for step in now.path if step not in born)


@contextmanager
def under(*steps):
    now.steps += 1
    if now.steps > _MOST_STEPS:
        raise TooLong
    before, now.path = now.path, (*now.path, *steps)
    try:
        yield
    finally:
        now.path = before


def unknown():
    return Formula("unknown", (next(now.numbers),))


def is_unknown(value):
    return isinstance(value, Formula) and value.operation == "unknown"


def formula(operation, *arguments):
    terms = tuple(map(term, arguments))
    if any(
        map(is_unknown, terms[:1] if operation == "attr" else () if operation in _KEEP_UNKNOWNS else terms)
    ):
        return unknown()
    if operation == "if":  # Only the longer branch is given up.
        sizes = [getattr(each, "size", 1) for each in terms]
        if sum(sizes) >= _LARGEST and max(sizes[1:]) > 1:
            longer = sizes.index(max(sizes[1:]), 1)
            terms = (*terms[:longer], unknown(), *terms[longer + 1 :])
    key = (operation, *((type(each), each) for each in terms))
    if key not in now.formulas:
        made = Formula(operation, terms)
        now.formulas[key] = made if made.size <= _LARGEST else unknown()
    return now.formulas[key]


def term(value):
    """Gives `value` as a formula, or as a scalar of JSON."""
    match value := settled(value):
        case float() if not math.isfinite(value):
            return unknown()
        case Formula() | None | bool() | int() | float() | str():
            return value
        case Choice():
            with under(When(value.test, True)):
                yes = term(value.yes)
            with under(When(value.test, False)):
                return formula("if", value.test, yes, value.no)
        case set() | frozenset():
            return formula("list", *sorted(value, key=str))
        case list() | tuple() | range():
            return formula("list", *value)
        case dict():
            return formula("dict", formula("join", *(_entry(*pair) for pair in value.items())))
        case Items() if value.is_fixed:
            return formula("list", *(entry for _, entry in value.entries))
        case Items():
            return _joined(value.entries)
    return value.as_term() if hasattr(type(value), "as_term") else unknown()


def _entry(key, value):
    return term(spread(lambda each: [] if each is MISSING else [[key, each]], value))


def runs(entries):
    """Yields each step that neighbouring entries begin with, or None, and those entries without it."""
    for step, run in groupby(entries, lambda entry: next(iter(entry[0]), None)):
        yield step, [(path[1:], value) for path, value in run]


def _joined(entries):
    parts = []
    for step, run in runs(entries):
        if step is None:
            parts.append(formula("list", *(value for _, value in run)))
            continue
        with under(step):
            inner = _joined(run)
        if isinstance(step, Each):
            parts.append(formula("each", step.variable, step.of, inner))
        else:
            parts.append(formula("if", step.test, *((inner, []) if step.holds else ([], inner))))
    return parts[0] if len(parts) == 1 else formula("join", *parts)


def as_config(value):
    """Gives the formula of a config, with all that the code has assigned to it and to those within it."""

    def changed(config):
        if not isinstance(config, Formula):
            return config
        changes = {name: as_config(each) for name, each in now.assigned.get(config, {}).items()}
        for inner in list(now.assigned):
            if inner.operation == "attr" and inner.arguments[0] is config and now.assigned[inner]:
                changes.setdefault(inner.arguments[1], changed(inner))
        return formula("with", config, changes) if changes else config

    return spread(changed, value)


def as_json(value):
    if not isinstance(value, Formula):
        return value
    if value.operation == "copy":
        return as_json(value.arguments[0])
    return [value.operation, *map(as_json, () if is_unknown(value) else value.arguments)]


def concrete(value):
    """Gives the plain Python value, or raises LookupError if it depends on the config."""
    match value := settled(value):
        case Items() if value.is_fixed:
            return [concrete(entry) for _, entry in value.entries]
        case tuple() | list():
            return (tuple if isinstance(value, tuple) else list)(map(concrete, value))
        case dict() if type(value) is dict:
            return {key: concrete(entry) for key, entry in value.items()}
        case Formula() | Choice() | Items() | Instance() | Array():
            raise LookupError
    if value is MISSING or hasattr(type(value), "as_term"):
        raise LookupError
    return value


def _decided(test):
    return next((step.holds for step in now.path if isinstance(step, When) and step.test is test), None)


def settled(value):
    while isinstance(value, Choice) and (holds := _decided(value.test)) is not None:
        value = value.yes if holds else value.no
    return value


def truth(value):
    match value := settled(value):
        case Formula():
            return value
        case Choice():
            return term(spread(lambda each: each is not MISSING and truth(each), value))
        case Items():
            return bool(value.entries) if value.is_fixed else term(value)
        case Array():
            return unknown()
    return term(value) if hasattr(type(value), "as_term") else bool(value)


def _choice(test, yes, no):
    is_same = yes is no or (type(yes) is type(no) and isinstance(yes, int | float | str) and yes == no)
    if is_same:
        return yes
    made = Choice(test, yes, no)
    return term(made) if made.is_plain and made.alternatives > _MOST_ALTERNATIVES else made


def branch(condition, then, otherwise):
    """Runs both functions, each under its condition, and joins their results."""
    test = truth(condition)
    while isinstance(test, Formula) and test.operation == "not":
        test, then, otherwise = test.arguments[0], otherwise, then
    holds = _decided(test) if isinstance(test, Formula) else bool(test)
    if holds is not None:
        return then() if holds else otherwise()
    results = []
    for holds, run in ((True, then), (False, otherwise)):
        try:
            with under(When(test, holds)):
                results.append(run())
        except Raises:
            pass
    if not results:
        raise Raises
    return _choice(test, results[0], results[-1])


def spread(function, value):
    """Applies `function` to each alternative of `value`."""
    if isinstance(value := settled(value), Choice):
        return branch(value.test, lambda: spread(function, value.yes), lambda: spread(function, value.no))
    return function(value)


def put(store, key, value, born=()):
    """Assigns `value` where the present conditions hold, and keeps the old one elsewhere."""

    def merged(old, steps):
        if not steps:
            return value
        test, holds = steps[0].test, steps[0].holds
        yes, no = (old.yes, old.no) if isinstance(old, Choice) and old.test is test else (old, old)
        return (
            _choice(test, merged(yes, steps[1:]), no) if holds else _choice(test, yes, merged(no, steps[1:]))
        )

    store[key] = merged(store.get(key, MISSING), [step for step in since(born) if isinstance(step, When)])


def or_else(value, fallback):
    return spread(lambda each: fallback() if each is MISSING else each, value)


def for_each(iterable, run):
    def over(value):
        match value:
            case Instance():
                over(Items([(path, child) for path, (_, child) in value.children.entries]))
            case Items():
                for path, entry in list(value.entries):
                    with under(*path):
                        run(entry)
            case dict():
                for key, entry in list(value.items()):
                    spread(lambda each, key=key: each is MISSING or run(key), entry)
            case Formula() | Array():
                is_array = isinstance(value, Array)
                of = formula("range", formula("item", value.shape, 0)) if is_array else value
                with under(Each(variable := f"v{next(now.variables)}", of)):
                    run(unknown() if is_array or is_unknown(value) else formula("variable", variable))
            case _ if value is MISSING or value is None:
                raise Raises
            case _:
                for entry in sorted(value, key=str) if isinstance(value, set | frozenset) else list(value):
                    run(entry)

    spread(over, iterable)


def listed(iterable):
    found = Items()
    for_each(iterable, found.append)
    return found
