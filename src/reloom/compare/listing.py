"""What can still be shown of a checkpoint that reloom refuses to read as a model."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from reloom.containers.dcp import METADATA, read_dcp
from reloom.containers.pdparams import read_pdparams
from reloom.containers.torch_file import read_torch_file
from reloom.errors import ReloomError
from reloom.layouts.weight_files import read_weights_file
from reloom.model.ledger import Ledger
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor

_CONTAINERS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.pdparams", METADATA)
_MOST_FILES = 1000
_DEPTH = 4


@dataclass
class Listing(Ledger):
    """A ledger that remembers each tensor as it was stored."""

    stored: dict[str, Tensor] = field(default_factory=dict)

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        super().add(tensors)
        self.stored |= tensors


def tensors_in_files(path: Location) -> dict[str, Tensor]:
    """Gives those of every file that opens, whatever its layout, up to two folders down."""
    if path.is_file():
        return _tensors_in(path)
    globs = ["*/" * depth + glob for depth in range(3) for glob in _CONTAINERS]
    files = {
        name: found for name in path.matching(globs)[:_MOST_FILES] if (found := _tensors_in(path / name))
    }
    return {
        f"{name}: {key}" if len(files) > 1 else key: tensor
        for name, found in files.items()
        for key, tensor in found.items()
    }


def _tensors_in(file: Location) -> dict[str, Tensor]:
    with suppress(ReloomError):
        if file.name == METADATA:
            return read_dcp(file.parent, skip=lambda key: False).tensors
        if file.name.endswith(".pdparams"):
            return read_pdparams(file)
        return read_weights_file(file, Ledger())
    with suppress(ReloomError):
        return _nested_tensors(read_torch_file(file).content)
    return {}


def _nested_tensors(content: object) -> dict[str, Tensor]:
    """Gives those in a pickle's dicts. Each dict is entered once, since it may hold itself."""
    found, seen, level = {}, set[int](), [("", content)]
    for _ in range(_DEPTH + 1):
        inner = []
        for name, value in level:
            if isinstance(value, Tensor):
                found[name.lstrip(".")] = value
            elif isinstance(value, dict) and id(value) not in seen:
                seen.add(id(value))
                inner += [(f"{name}.{key}", item) for key, item in value.items() if type(key) in (str, int)]
        level = inner
    return found
