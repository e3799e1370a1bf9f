"""What a quantised format is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

from reloom.tensor.boxes import Shape
from reloom.tensor.lazy import Tensor

Tensors: TypeAlias = Mapping[str, Tensor]
Scheme: TypeAlias = dict[str, Any]  # a config's `quantization_config`


class Encoded(NamedTuple):
    stored: dict[str, Tensor]
    values: Tensor  # as they read back
    measured: Sequence[Tensor] = ()  # These codes among `stored` note their error as they are computed.


class Form(ABC):
    """How one weight is stored."""

    axes: ClassVar[int] = 2
    config: ClassVar[Mapping[str, Any]] = {}  # A config needs these keys too.

    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def encode(self, name: str, tensor: Tensor) -> Encoded:
        """Reads no value. A tensor that was decoded from this very form keeps its codes."""

    def misreading(self, shape: Shape) -> str:
        """Says how a loader would get a weight of this shape wrong, if one would."""
        return ""


class Recipe(NamedTuple):
    forms: Mapping[str, Form]  # by the name of each weight that is quantised
    scheme: Scheme


class Quantised(NamedTuple):
    """A model's tensors, under Hugging Face's names."""

    recipe: Recipe
    plain: Tensors
    stored: Mapping[str, Tensors]  # for each of `recipe.forms`


class Stored(Protocol):
    """The tensors of a checkpoint, among which `decode` works."""

    tensors: dict[str, Tensor]

    def replace(self, old: Iterable[str], new: Tensors) -> None: ...
    def drop(self, name: str, reason: str) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Format:
    summary: str
    recognises: Callable[[Scheme], bool]
    decode: Callable[[Stored, Scheme], Iterable[str]]  # It yields a line for each change that it made.
    config_keys: Sequence[str] = ()  # These mean nothing once the weights are decoded.
    # For `--like`, it gives the form of one decoded weight, from its name, its values and what was stored.
    form_of: Callable[[str, Tensor, Tensors, Scheme], Form]
    # For each name that `--quantize` takes, it gives the recipe for the tensors, with globs of the modules to spare.
    recipes: Mapping[str, Callable[[Tensors, Sequence[str]], Recipe]] = field(default_factory=dict)
