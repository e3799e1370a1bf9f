"""Reads one file of weights, in safetensors or in torch's format."""

from typing import Any

from reloom.containers.safetensors import is_safetensors, read_safetensors
from reloom.containers.torch_file import flatten, read_torch_file
from reloom.errors import ReloomError
from reloom.layouts.averages import (
    LIGHTNINGS_LIVE,
    choose_in_lightning,
    is_average,
    tensors_within,
    with_picked_average,
)
from reloom.model.ledger import Ledger
from reloom.storage.location import Location
from reloom.tensor.lazy import Tensor

_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module")


def read_weights_file(file: Location, ledger: Ledger, resumes: bool = False) -> dict[str, Tensor]:
    """A run that `resumes` needs the weights that it trained, and not their average."""
    if file.name.endswith(".safetensors") or is_safetensors(file):
        return with_picked_average(read_safetensors(file).tensors, ledger)
    saved = read_torch_file(file)
    content, averages = saved.content, {}
    if isinstance(content, dict) and LIGHTNINGS_LIVE in content:
        choose_in_lightning(resumes, ledger)
    elif isinstance(content, dict) and is_average(ledger.pick) and content.keys() & set(_STATE_KEYS):
        averages = {
            n: t for key in filter(is_average, content) for n, t in tensors_within(content[key], key).items()
        }
        content = {key: value for key, value in content.items() if not is_average(key)}
    state = _state_dict(file, content, ledger)
    tensors = flatten(state, file, skip=lambda name: name.endswith("_extra_state"))
    tensors = with_picked_average(tensors | averages, ledger, in_order=True)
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
