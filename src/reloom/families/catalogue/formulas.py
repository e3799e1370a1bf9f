"""Works out the catalogue's formulas, each of which is a scalar or a list of an operation and its arguments."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from reloom.errors import ReloomError
from reloom.families.catalogue.entries import entry, index

_LONGEST = 1 << 18  # of a list that a setting may call for
_MOST_STEPS, _LEAST_STEPS, _STEPS_FOR_A_TENSOR = 3_000_000, 150_000, 1000
_UNDECIDED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RecursionError)


class _Unknown:
    """It stands for what the catalogue cannot tell, and fails any use, so that the result is unknown too."""

    def __bool__(self, *_: object) -> NoReturn:
        raise TypeError

    __eq__ = __hash__ = __repr__ = __bool__


UNKNOWN: Any = _Unknown()
_ABSENT: Any = object()


class Budget:
    """Bounds the work that one config can cause, by the number of tensors that the checkpoint has."""

    def __init__(self, tensors: int) -> None:
        self.left = min(_MOST_STEPS, _LEAST_STEPS + _STEPS_FOR_A_TENSOR * tensors)

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise _too_large()


def _too_large() -> ReloomError:
    return ReloomError("The settings call for far more layers or experts than the checkpoint has.")


class Settings:
    """A config, with the defaults and the derived values that its class in transformers gives it."""

    def __init__(self, key: str, stated: Mapping[str, Any], budget: Budget, is_raw: bool = False) -> None:
        self.key = index()["types"].get(key, {"config": key})["config"]
        self.entry, self.stated, self.budget, self.is_raw = entry(self.key), stated, budget, is_raw
        self.values: dict[str, Any] = {}

    def get(self, name: str, default: Any = UNKNOWN) -> Any:
        name = self.entry["aliases"].get(name, name)
        if name not in self.values:
            self.values[name] = self._find(name)
        return default if self.values[name] is _ABSENT else self.values[name]

    def _find(self, name: str) -> Any:
        if name in self.entry["derived"] and not self.is_raw:
            return evaluate(self.entry["derived"][name], self, {})
        if name == "num_labels":
            labels = self.get("id2label", None)
            return self.stated.get(name, 2) if labels is None else len(labels)
        spellings = [*(alias for alias, usual in self.entry["aliases"].items() if usual == name), name]
        stated = (self.stated[key] for key in spellings if key in self.stated)
        return next(stated, self.entry["defaults"].get(name, _ABSENT))

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        twin = Settings(self.key, self.stated, self.budget, self.is_raw)
        twin.values = self.values | {self.entry["aliases"].get(k, k): v for k, v in changes.items()}
        return twin

    def of_text(self) -> "Settings":
        inner = (self.get(name, None) for name in ("text_encoder", "decoder", "generator", "text_config"))
        return next((each for each in inner if isinstance(each, Settings)), self)

    def of_layers(self) -> list["Settings"]:
        changes = {int(layer): own for layer, own in (self.get("per_layer_config", None) or {}).items()}
        layers = _range(self.get("num_hidden_layers"))
        return [self.changed(changes[layer]) if layer in changes else self for layer in layers]


def _range(*bounds: int) -> list[int]:
    if len(numbers := range(*bounds)) > _LONGEST:
        raise _too_large()
    return list(numbers)


def _times(left: Any, right: Any) -> Any:
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, list | str) and len(repeated) * operator.index(times) > _LONGEST:
            raise _too_large()
    return left * right


def _set_all(container: Any, pairs: list[Any]) -> Any:
    container = container.copy()
    for key, value in pairs:
        container[key] = value
    return container


def _is_instance(value: Any, kinds: list[str]) -> bool:
    if isinstance(value, Settings) and value.key in kinds:
        return True
    return any(kind.__name__ in kinds for kind in type(value).__mro__)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "truediv", "floordiv", "or_", "and_", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    **{name: getattr(math, name) for name in ("ceil", "floor", "sqrt", "prod", "log2", "log")},
    **{
        each.__name__: each
        for each in (int, float, bool, str, len, min, max, sum, abs, round, any, all, sorted)
    },
    "mul": _times,
    "mod": lambda left, right: (left + 0) % right,  # The sum fails for text, which `%` would format.
    "pow": lambda base, power: base**power if abs(power) <= 64 else UNKNOWN,
    "range": _range,
    "not": operator.not_,
    "is": operator.is_,
    "in": lambda value, container: value in container,
    "item": operator.getitem,
    "slice": lambda values, *bounds: values[slice(*bounds)],
    "set": lambda container, *pair: _set_all(container, [pair]),
    "set_all": _set_all,
    "without": lambda mapping, key: {name: value for name, value in mapping.items() if name != key},
    "tuple": list,
    "unique": lambda values: sorted(set(values), key=str),
    "reversed": lambda values: values[::-1],
    "zip": lambda *lists: list(map(list, zip(*lists, strict=False))),
    "enumerate": lambda *given: list(map(list, enumerate(*given))),
    "join": lambda *lists: [value for values in lists for value in values],
    "dict": dict,
    "text": lambda *parts: "".join(map(str, parts)),
    "call": lambda method, owner, *arguments: getattr(owner, method)(*arguments),
    "isinstance": _is_instance,
    "respelt": lambda names, usual: names and [usual.get(name, name) for name in names],
    "has": lambda settings, name: settings.get(name, _ABSENT) is not _ABSENT,
    "with": Settings.changed,
    "text_config": Settings.of_text,
    "layers": Settings.of_layers,
}


def evaluate(formula: Any, settings: Settings, variables: Mapping[str, Any]) -> Any:
    if not isinstance(formula, list):
        return formula
    settings.budget.spend(1)
    try:
        return _applied(formula, settings, variables)
    except _UNDECIDED:
        return UNKNOWN


def _applied(formula: list[Any], settings: Settings, variables: Mapping[str, Any]) -> Any:
    def value(inner: Any, **more: Any) -> Any:
        return evaluate(inner, settings, {**variables, **more} if more else variables)

    match formula:
        case ["config"]:
            return settings
        case ["raw"]:
            return Settings(settings.key, settings.stated, settings.budget, is_raw=True)
        case ["stated"]:
            return dict(settings.stated)
        case ["extras"]:
            return {key: each for key, each in settings.stated.items() if key not in settings.entry["fields"]}
        case ["variable", name]:
            return variables[name]
        case ["attr", owner, name, *default]:
            inner = value(owner)
            found = (
                inner.get(value(name), _ABSENT)
                if isinstance(inner, Settings) or inner is UNKNOWN
                else _ABSENT
            )
            return value(default[0]) if found is _ABSENT else found
        case ["if", test, yes, no]:
            return value(yes if value(test) else no)
        case ["and", *tests]:
            return all(map(value, tests))
        case ["list", *values]:
            return list(map(value, values))
        case ["section", inner, usual, is_fixed, absent]:
            if (stated := value(inner)) is None or isinstance(stated, Settings):
                return stated or value(absent)
            return Settings(
                usual if is_fixed else stated.get("model_type", usual), dict(stated), settings.budget
            )
        case ["sides", size, axes]:
            return sides if type(sides := value(size)) is list else [sides] * axes
        case ["each", name, of, inner]:
            return [found for each in value(of) for found in value(inner, **{name: each})]
    operation, arguments = formula[0], list(map(value, formula[1:]))
    if any(argument is UNKNOWN for argument in arguments):
        return UNKNOWN
    if operation == "new":
        return Settings(arguments[0], dict(arguments[1]), settings.budget)
    result = _OPERATIONS[operation](*arguments)
    settings.budget.spend(len(result) // 16 if isinstance(result, list) else 0)
    return result
