"""What a quantised format is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

from reloom.errors import ReloomError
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

    axes: ClassVar[Sequence[int]] = (2,)

    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def encode(self, name: str, tensor: Tensor) -> Encoded:
        """Reads no value. A tensor that was decoded from this very form keeps its codes."""

    @property
    def peers(self) -> Sequence[str]:
        """Names the weights whose values `among` needs."""
        return ()

    def among(self, tensors: Tensors) -> "Form":
        """Call this before `encode`, which may then share a scale with other weights."""
        return self

    def misreading(self, name: str, shape: Shape) -> str:
        """Says how a loader would get a weight of this shape wrong, if one would."""
        return ""


class Recipe(NamedTuple):
    forms: Mapping[str, Form]  # by the name of each weight that is quantised
    scheme: Scheme
    beside: Mapping[str, Any] = {}  # The config needs these keys too.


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


def _not_written(name: str, values: Tensor, stored: Tensors, scheme: Scheme) -> Form:
    raise ReloomError(
        f"It is quantised with {scheme['quant_method']}. `--quantize int4` and `nvfp4` need no such tool."
    )


@dataclass(frozen=True, kw_only=True)
class Format:
    reads: Mapping[str, str]  # For each `quant_method`, it names the forms, as docs/quantised.md lists them.
    recognises: Callable[[Scheme], bool]
    decode: Callable[[Stored, Scheme], Iterable[str]]  # It yields a line for each change that it made.
    config_keys: Sequence[str] = ()  # These mean nothing once the weights are decoded.
    # For `--like`, it gives the form of one decoded weight, from its name, its values and what was stored.
    form_of: Callable[[str, Tensor, Tensors, Scheme], Form] = _not_written
    # For each name that `--quantize` takes, it gives the recipe for the tensors, with globs of the modules to spare.
    recipes: Mapping[str, Callable[[Tensors, Sequence[str]], Recipe]] = field(default_factory=dict)
