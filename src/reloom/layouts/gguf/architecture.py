"""One of llama.cpp's architectures: its keys and tensor names, as rows and rules that run both ways."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reloom.errors import Misfit
from reloom.layouts.gguf.forms import Form, Split
from reloom.model.config import Config, Fields, Setting, read_settings
from reloom.model.ledger import Ledger
from reloom.model.packing import Binding
from reloom.model.schema import Schema
from reloom.model.structure import Structure
from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import BYTE
from reloom.tensor.lazy import Tensor, Zeros

HAS = "has "  # Before a tensor's name, it makes a key that is true if the file has the tensor.
HINT = "reloom."  # llama.cpp ignores such keys. They say what the other keys leave open.

_LAYER = re.compile(r"^(v\.|enc\.|dec\.)?blk\.[0-9]+\.")
Rescaling = tuple[Fields, str, float]  # the settings that llama.cpp has, a glob of roles, and their factor


def within_layer(name: str) -> str:
    return _LAYER.sub("", name)


def module_of(name: str) -> str:
    return within_layer(name).removesuffix(".weight").removesuffix(".bias")


@dataclass(frozen=True, kw_only=True)
class Table:
    """The names and forms of one file's tensors. `forms` and `splits` go by names within a layer."""

    schema: Schema
    forms: Mapping[str, Sequence[Form]] = field(default_factory=dict)
    splits: Mapping[str, Split] = field(default_factory=dict)

    def stored(self, name: str, tensor: Tensor, structure: Structure) -> dict[str, Tensor]:
        for form in self.forms.get(module_of(name), ()):
            tensor = form.store(tensor, structure)
        split, parts = self._split(name)
        return dict(zip(parts, split.cut(tensor, structure) if split else [tensor], strict=True))

    def restore(self, ledger: Ledger, bindings: Iterable[Binding], structure: Structure) -> None:
        """Undoes `stored` for each tensor that the ledger has."""
        for binding in bindings:
            (split, parts), forms = self._split(name := binding.name), self.forms.get(module_of(name), ())
            if not all(part in ledger for part in parts):
                continue
            stored = self.stored(name, Zeros(binding.shape, BYTE), structure)
            found = [_in_shape(ledger.tensors[part], blank.shape, part) for part, blank in stored.items()]
            tensor = split.join(found) if split else found[0]
            for form in reversed(forms):
                tensor = form.restore(tensor, binding.shape, structure)
            ledger.replace(parts, {name: tensor})

    def _split(self, name: str) -> tuple[Split | None, list[str]]:
        for key in within_layer(name), module_of(name):
            if split := self.splits.get(key):
                return split, [name.replace(key, part) for part in split.names]
        return None, [name]


def _in_shape(tensor: Tensor, shape: Shape, name: str) -> Tensor:
    """To ggml, leading axes of size one are no axes, so tools add and drop them."""
    if (1,) * len(shape) + tensor.shape != (1,) * len(tensor.shape) + shape:
        raise Misfit(f"{name} has the shape {list(tensor.shape)}, but the keys imply {list(shape)}.")
    return tensor.reshape(shape)


@dataclass(frozen=True, kw_only=True)
class Architecture(Table):
    """Reading the rows gives what llama.cpp computes, whatever was written.

    Rows see keys without the architecture's name before them, and the small tensors that hold settings.
    """

    name: str
    families: Sequence[str]  # A file is read as the first of these that fits.
    fixed: Mapping[str, Any]
    settings: Sequence[Setting]
    rescaling: Callable[[Structure], Rescaling | None] = lambda structure: None
    unadapted: Sequence[str] = ()  # llama.cpp ignores an adapter on these modules.

    def fields(self, config: Config) -> Fields:
        return read_settings(self.settings, config, self.fixed)
