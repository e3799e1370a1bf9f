"""Finds an adapter's files, and sorts its tensors by the module that they belong to."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from reloom.containers.text import read_json
from reloom.errors import ReloomError, some
from reloom.families.live_names import unwrapped
from reloom.families.name_checks import require_values
from reloom.layouts.hf.reading import read_weights_file
from reloom.layouts.peft.config import AdapterConfig
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.storage.location import Location
from reloom.tensor.dtypes import FLOATS
from reloom.tensor.lazy import Tensor

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in peft's order of preference

PREFIX = "base_model.model."
_PART = re.compile(
    r"(?P<module>.+?)(?P<wrappers>(?:\.base_layer)*)\.lora_(?P<part>(?:embedding_)?[AB]|magnitude_vector)"
    r"(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)
_WRAPPERS = re.compile(r"\.(?:base_layer|modules_to_save(?:\.default)?)(?=\.)")

Whole = dict[str, tuple[str, Tensor]]  # the model's name, to the stored name and what takes its place


@dataclass
class Update:
    """The factors of one matrix, or of one stack of experts."""

    module: str
    depth: int  # of peft's wrappers, one for each adapted parameter of the module
    parts: dict[str, Tensor] = field(default_factory=dict)  # A, B, B.bias, embedding_A, ..., magnitude_vector
    names: dict[str, str] = field(default_factory=dict)  # of each part, as stored
    origins: tuple[str, ...] = ()  # all stored names, where the parts were made from several


@dataclass(frozen=True)
class Adapter:
    config: AdapterConfig
    updates: list[Update]
    whole: Whole


def recognise(path: Location) -> Location | None:
    folder = path.parent if path.name.startswith("adapter_") and path.is_file() else path
    return folder if ADAPTER_CONFIG in folder.names() else None


def adapter_file(path: Location, folder: Location) -> Location | None:
    if path.is_file() and path.name != ADAPTER_CONFIG:
        return path
    return next((folder / name for name in ADAPTER_FILES if name in folder.names()), None)


def read_adapter(path: Location, folder: Location, overrides: Config, ledger: Ledger) -> Adapter:
    config = AdapterConfig.checked({**read_json(folder / ADAPTER_CONFIG), **overrides}, folder)
    if not (file := adapter_file(path, folder)):
        raise ReloomError(f"{folder} is a PEFT adapter that lacks its {ADAPTER_FILES[0]}.")
    ledger.add(read_weights_file(file, ledger))
    return adapter_from(ledger, config)


def adapter_from(ledger: Ledger, config: AdapterConfig) -> Adapter:
    names = {stored: unwrapped(stored, outermost=True).removeprefix(PREFIX) for stored in ledger.tensors}
    return whole_adapter(config, *sorted_tensors(names, ledger))


def sorted_tensors(names: Mapping[str, str], ledger: Ledger) -> tuple[list[Update], Whole]:
    """Takes them from the ledger. `names` has the model's own name for each stored one."""
    require_values(ledger)
    updates: dict[tuple[str, int], Update] = {}
    whole: Whole = {}
    for stored, given in names.items():
        name = _WRAPPERS.sub("", given)
        if ".original_module." in name:
            ledger.drop(stored, "the frozen original of one of modules_to_save")
            continue
        if name in whole:
            ledger.drop_duplicate(stored, *whole[name])
            continue
        tensor = ledger.take(stored)
        if match := _PART.fullmatch(given):
            key, part = (match["module"], match["wrappers"].count(".")), match["part"] + (match["bias"] or "")
            update = updates.setdefault(key, Update(*key))
            if part in update.parts:
                raise ReloomError(
                    f"The adapter holds {stored} under two names. Choose which to lose with --drop."
                )
            update.parts[part], update.names[part] = tensor, stored
            if tensor.dtype not in FLOATS:
                raise ReloomError(
                    f"{stored} is {tensor.dtype.name}, but an adapter's factors must be floats."
                )
        else:
            whole[name] = stored, tensor
    if not updates:
        raise ReloomError(f"The adapter holds no LoRA factors. It has: {some(whole) or 'nothing'}.")
    return list(updates.values()), whole


def whole_adapter(config: AdapterConfig, updates: list[Update], whole: Whole) -> Adapter:
    for update in updates:
        _require_whole(update, config)
    return Adapter(config, updates, whole)


def _require_whole(update: Update, config: AdapterConfig) -> None:
    kind = "embedding_" if any(part.startswith("embedding_") for part in update.parts) else ""
    wanted = [f"{kind}A", f"{kind}B"]
    wanted += ["magnitude_vector"] * config.has("use_dora")
    wanted += ["B.bias"] * (config.has("lora_bias") and not kind)
    if lacking := [f"lora_{part}" for part in wanted if part not in update.parts]:
        raise ReloomError(f"The adapter of {update.module} lacks its {some(lacking)}.", code="damaged")
    if spare := [name for part, name in update.names.items() if part not in wanted]:
        raise ReloomError(f"The adapter holds {some(spare)}, which its {ADAPTER_CONFIG} does not call for.")
