"""The folder that `mlx_lm.lora` trains into, which has the newest weights and a numbered file for each save."""

import re

from reloom.containers.safetensors import read_safetensors
from reloom.errors import ReloomError, StorageError
from reloom.layouts.peft.reading import ADAPTER_CONFIG, ADAPTER_FILES
from reloom.layouts.saves import Save
from reloom.storage.location import Location

WEIGHTS = "adapters.safetensors"

_NUMBERED = re.compile(r"[0-9]{1,18}_adapters\.safetensors")


class _NumberedSave(Save):
    @property
    def name(self) -> str:
        return self.path.name.removesuffix(".safetensors")

    @property
    def number(self) -> int:
        return int(self.path.name.partition("_")[0])


def _is_weights(name: str) -> bool:
    return name == WEIGHTS or bool(_NUMBERED.fullmatch(name))


def recognise(path: Location) -> Location | None:
    """A folder that has peft's weights too is peft's, unless one of these files is named."""
    if _is_weights(path.name) and path.is_file():
        return path.parent
    folder = path.parent if path.name == ADAPTER_CONFIG else path
    names = set(folder.names())
    is_own = ADAPTER_CONFIG in names and any(map(_is_weights, names)) and names.isdisjoint(ADAPTER_FILES)
    return folder if is_own else None


def weights_file(path: Location) -> Location:
    if path.is_file() and path.name != ADAPTER_CONFIG:
        return path
    return (path.parent if path.is_file() else path) / WEIGHTS


def saves(run: Location) -> list[Save]:
    names = filter(_NUMBERED.fullmatch, run.names())
    return [_NumberedSave(run / name, _unfinished(run / name), (name,)) for name in names]


def _unfinished(file: Location) -> str:
    try:
        read_safetensors(file)
    except StorageError:
        raise
    except ReloomError:
        return "it is cut short"
    return ""
