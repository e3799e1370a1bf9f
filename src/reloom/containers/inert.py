"""What a pickle describes, as records that do nothing."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Global:
    """The name of a class or function. It is never imported."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(slots=True, eq=False, repr=False)
class Object:
    """The call or instance that a pickle asks for. It is never made."""

    maker: Any  # usually a Global
    args: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)  # of a dict subclass
    elements: list[Any] = field(default_factory=list)  # of a list subclass
    is_instance: bool = False  # made by `__new__`, not by calling `maker`

    @property
    def kind(self) -> str:
        return str(self.maker) if isinstance(self.maker, Global) else "an unnamed class"

    @property
    def fields(self) -> dict[Any, Any]:
        return self.state if isinstance(self.state, dict) else {}

    def __repr__(self) -> str:
        return f"<{self.kind}>"


@dataclass(frozen=True, slots=True)
class Blob:
    """Bytes or long text, left where they lie in the pickle's stream."""

    offset: int
    length: int
    is_text: bool = False


@dataclass(frozen=True, slots=True, eq=False, repr=False)  # `key` may be a graph that never ends
class Persistent:
    """A reference to data that is stored outside the pickle."""

    key: Any
