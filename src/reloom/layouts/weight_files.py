"""Reads one file of weights, in safetensors or in torch's format."""

from typing import Any

from reloom.containers.safetensors import is_safetensors, read_safetensors
from reloom.containers.torch_file import flatten, read_torch_file
from reloom.errors import ReloomError
from reloom.model.ledger import Ledger
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor

_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module")


def read_weights_file(file: Location, ledger: Ledger) -> dict[str, Tensor]:
    if file.name.endswith(".safetensors") or is_safetensors(file):
        return read_safetensors(file).tensors
    saved = read_torch_file(file)
    state = _state_dict(file, saved.content, ledger)
    tensors = flatten(state, file, skip=lambda name: name.endswith("_extra_state"))
    ledger.thorough_checks += saved.checksums(of=tensors.values())
    return tensors


def _state_dict(file: Location, content: Any, ledger: Ledger) -> Any:
    """Gives the weights within a training script's dict, whose other entries are dropped by name."""
    sets = (
        [key for key, value in content.items() if isinstance(value, dict)]
        if isinstance(content, dict)
        else []
    )
    picked = ledger.picked(sets, "entries") if ledger.pick in sets else None
    for _ in _STATE_KEYS:
        keys = [
            key for key in _STATE_KEYS if isinstance(content, dict) and isinstance(content.get(key), dict)
        ]
        keys, picked = [picked] if picked else keys, None
        if not keys:
            break
        if len(keys) > 1:
            raise ReloomError(
                f"{file} has weights under both {keys[0]!r} and {keys[1]!r}. Choose with --pick NAME."
            )
        for key, value in content.items():
            if key != keys[0] and not (isinstance(value, Tensor) and value.size > 1):
                ledger.drop(str(key), f"training state stored beside {keys[0]!r}")
            elif key != keys[0]:
                ledger.add({str(key): value})
        content = content[keys[0]]
    return content
