"""Rows between the keys of a framework's config and a structure's settings, each used in both directions."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from reloom.errors import ReloomError, Unmapped
from reloom.model.blocks.base import Block
from reloom.model.layering import kinds_in
from reloom.model.structure import LAYER_COUNTS, MAX_LAYERS, Structure, setting_type

Config: TypeAlias = Mapping[str, Any]
Fields: TypeAlias = dict[str, Any]
T = TypeVar("T", int, float, bool, str)

MAX_SETTING = 1 << 40
MAX_LABELS = 1 << 20

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_SAME_ACTIVATION = dict.fromkeys(("gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "gelu_new")
_SAME_ACTIVATION |= {"gelu_python": "gelu", "swish": "silu"}


def setting(config: Config, key: str, kind: type[T], default: T | None = None) -> T:
    """Gives `config[key]`, held to its type. With no default it is required, and a size must be positive."""
    value: Any = config.get(key)
    if value is None and default is None:
        raise Unmapped(f"The setting {key} is not recorded. Give it with --set {key}=VALUE or --config.")
    if value is None and default is not None:
        return default
    if kind is bool and type(value) is int and value in (0, 1):
        value = bool(value)
    is_number = type(value) in (int, float) and abs(value) <= MAX_SETTING and math.isfinite(value)
    if is_number and (kind is float or (kind is int and value == int(value))):
        value = kind(value)
        if value < 0 or (value == 0 and default is None):
            raise ReloomError(f"The setting {key} must be positive, not {value}.")
    elif kind in (int, float) or type(value) is not kind:
        shown = repr(value)[:80] if isinstance(value, str | int | float) else f"a {type(value).__name__}"
        raise ReloomError(f"The setting {key} must be {_KINDS[kind]} within reason, not {shown}.")
    return value  # type: ignore[no-any-return]


def agreed(values: Mapping[str, Any]) -> Any:
    """Gives the one value of two keys that mean the same, or None if neither states it."""
    stated = [value for value in values.values() if value is not None]
    if stated and stated[0] != stated[-1]:
        raise Unmapped(f"The settings {' and '.join(values)} mean the same, but differ.")
    return stated[0] if stated else None


class Setting(Protocol):
    @property
    def keys(self) -> tuple[str, ...]: ...

    def read(self, config: Config, fields: Fields) -> Fields:
        """Gives the settings that `config` implies. `fields` holds those of the rows before this one."""

    def write(self, structure: Structure) -> dict[str, Any]: ...


class Key:
    """A key that holds one setting, or several equal ones.

    `default` applies if the key is absent, and `null`, if given, where it is null. Either may be a function of the
    earlier settings. A key with no default is required. `means` translates its values, and refuses any other.
    A `quiet` key is not written at its default.
    """

    def __init__(
        self,
        key: str,
        *names: str,
        default: Any = None,
        null: Any = None,
        also: str = "",
        means: Mapping[Any, Any] | None = None,
        quiet: bool = False,
    ) -> None:
        self.keys = (key, also) if also else (key,)
        self.names, self.default, self.null, self.means, self.quiet = names, default, null, means, quiet

    def read(self, config: Config, fields: Fields) -> Fields:
        stated = [key for key in self.keys if key in config]
        if len(stated) > 1 and config[stated[0]] != config[stated[1]]:
            raise ReloomError(f"The settings {stated[0]} and {stated[1]} mean the same, but differ.")
        default = self.null if stated and self.null is not None else self.default
        default = default(fields) if callable(default) else default
        kind = type(next(iter(self.means))) if self.means else setting_type(self.names[0])
        value = setting(config, (stated or self.keys)[0], kind, default)
        if self.means and value not in self.means:
            raise Unmapped(
                f"The setting {self.keys[0]} is {value!r:.80}, which reloom has no counterpart for."
            )
        if self.means:
            value = self.means[value]
        if self.names == ("activation",):
            value = _SAME_ACTIVATION.get(value, value)
        if self.names[0] in LAYER_COUNTS and value > MAX_LAYERS:
            raise ReloomError(f"The setting {self.keys[0]} is {value:,}; the limit is {MAX_LAYERS:,} layers.")
        return dict.fromkeys(self.names, value)

    def write(self, structure: Structure) -> dict[str, Any]:
        value = structure[self.names[0]]
        if self.means:
            value = next((spelt for spelt, meant in self.means.items() if meant == value), self.default)
        if self.quiet and value == self.default:
            return {}
        return {self.keys[0]: None if value == self.null else value}


class Usually:
    """A key whose unusual values change the arithmetic in a way that no other framework has.

    A `stated` key is written at its usual value too, for readers that have another default.
    """

    def __init__(self, key: str, *usual: Any, stated: bool = False) -> None:
        self.keys, self.usual = (key,), (None, *usual)
        self.stated = {key: usual[0]} if stated else {}

    def read(self, config: Config, fields: Fields) -> Fields:
        value = config.get(self.keys[0])
        return {} if value in self.usual else {"other": fields.get("other", {}) | {self.keys[0]: value}}

    def write(self, structure: Structure) -> dict[str, Any]:
        return self.stated | {key: structure.other[key] for key in self.keys if key in structure.other}


@dataclass(frozen=True)
class Derived:
    """Keys and settings that are related by more than a change of name."""

    keys: tuple[str, ...]
    read: Callable[[Config, Fields], Fields]
    write: Callable[[Structure], dict[str, Any]] = lambda structure: {}


def only_written(write: Callable[[Structure], dict[str, Any]]) -> Setting:
    """This is for keys that some loader wants, and that follow from other settings."""
    return Derived((), lambda config, fields: {}, write)


def only_with(kind: type[Block], rows: Sequence[Setting]) -> Setting:
    """Applies `rows` only to a model that has a block of this kind. An earlier row says which blocks it has."""
    return Derived(
        tuple(key for row in rows for key in row.keys),
        lambda config, fields: read_settings(rows, config, fields) if kind in kinds_in(fields) else {},
        lambda structure: write_settings(rows, structure) if structure.has(kind) else {},
    )


def read_settings(rows: Iterable[Setting], config: Config, fields: Mapping[str, Any]) -> Fields:
    found = dict(fields)
    for row in rows:
        found |= row.read(config, found)
    return found


def write_settings(rows: Iterable[Setting], structure: Structure) -> dict[str, Any]:
    return {key: value for row in rows for key, value in row.write(structure).items()}
