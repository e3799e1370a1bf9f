"""What every block is: a frozen record of its own settings, which declares its own tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from difflib import get_close_matches
from functools import cache, cached_property, reduce
from typing import Any, ClassVar, Literal, Self, get_origin

from reloom.errors import ReloomError
from reloom.tensor.boxes import Shape


@dataclass(frozen=True, slots=True)
class Slot:
    """One tensor of a block. Matrices are [out, in], and every role ends in `.weight` or `.bias`."""

    role: str  # within the block; `{}` stands for `number`
    shape: Shape
    axes: Mapping[str, int] = field(default_factory=dict)  # how many heads or groups its rows fall into
    expert: int | None = None
    trained: bool = True
    is_norm_scale: bool = False
    unused: bool = False  # the model never reads it and so lacks it, but a layout may keep room for it
    depth: int | None = None  # its layer, in a block that is a whole tower
    used_rows: int = 0  # if not 0, the model never reads the rows after these

    @property
    def number(self) -> int | None:
        return self.depth if self.expert is None else self.expert


def linear(name: str, outputs: int, inputs: int, bias: bool = False, **axes: int) -> Iterator[Slot]:
    yield Slot(f"{name}.weight", (outputs, inputs), axes)
    if bias:
        yield Slot(f"{name}.bias", (outputs,), axes)


class Value:
    """Settings that several kinds of block have, such as those of a norm.

    In a block's field `norm`, the value's `kind` is the setting `norm`, and its `eps` the setting `norm_eps`.
    """


@dataclass(frozen=True)
class Declared:
    """A setting, as a block declares it."""

    path: tuple[str, ...]  # the attributes that lead to it
    type: Any
    default: Any


_KINDS: list[type["Block"]] = []


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """Each field is a setting, under the field's name. Blocks that have a field of the same name share that setting."""

    name: ClassVar[str] = ""  # goes before the roles of its slots

    hidden_size: int

    def __init_subclass__(cls) -> None:
        _KINDS.append(cls)

    @abstractmethod
    def slots(self) -> Iterator[Slot]: ...

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        own: dict[str, Any] = {}
        values: dict[str, dict[str, Any]] = {}
        for name, declared in _declared(cls).items():
            holder = values.setdefault(declared.path[0], {}) if len(declared.path) > 1 else own
            if name in settings:
                holder[declared.path[-1]] = settings[name]
        return cls(**own, **{name: _types(cls)[name](**value) for name, value in values.items()})

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {name: reduce(getattr, entry.path, self) for name, entry in _declared(type(self)).items()}


def declaration(name: str) -> Declared:
    for kind in _KINDS:
        if name in _declared(kind):
            return _declared(kind)[name]
    near = get_close_matches(name, [known for kind in _KINDS for known in _declared(kind)], 1)
    raise ReloomError(
        f"There is no setting called {name}" + (f"; the nearest is {near[0]}." if near else ".")
    )


@cache
def _types(record: Any) -> dict[str, Any]:
    return {entry.name: entry.type for entry in fields(record)}


@cache
def _declared(record: Any) -> dict[str, Declared]:
    found = {}
    for entry in fields(record):
        kind: Any = _types(record)[entry.name]
        if Value in getattr(kind, "__mro__", ()):
            for part in fields(kind):
                usual = entry.name if part.name == "kind" else f"{entry.name}_{part.name}"
                inner = replace(_declared(kind)[part.name], path=(entry.name, part.name))
                found[part.metadata.get("setting", usual)] = inner
        else:
            kind = str if get_origin(kind) is Literal else kind
            found[entry.name] = Declared(
                (entry.name,), kind, kind() if entry.default is MISSING else entry.default
            )
    return found
