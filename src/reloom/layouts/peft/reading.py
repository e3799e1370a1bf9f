"""Finds an adapter's files, and sorts its tensors by the module that they belong to."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

from reloom.containers.text import read_json
from reloom.errors import ReloomError, some
from reloom.families.live_names import unwrapped
from reloom.families.name_checks import require_values
from reloom.families.request import Request
from reloom.layouts import automodel
from reloom.layouts.base import Adapter
from reloom.layouts.optimizers.trainer import with_trainer_state
from reloom.layouts.peft.dialects import UNSLOTH_KEYS, in_pefts_order
from reloom.layouts.weight_files import read_weights_file
from reloom.model.ledger import Ledger
from reloom.model.lora import AdapterConfig, Lora, Update, Whole
from reloom.storage.location import Location
from reloom.tensor.dtypes import FLOATS

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in peft's order of preference

TRAINED_IN_FULL = ("vit.safetensors", "non_lora_trainables.bin")  # ms-swift and LLaVA keep these beside it.
_MOST_FOLDERS = 1000

# What the tensors cannot tell, so that `--set` may.
ADAPTER_KEYS = ("lora_alpha", "alpha_pattern", "use_rslora", "bias", "task_type")

PREFIX = "base_model.model."
_PART = re.compile(
    r"(?P<module>.+?)(?P<wrappers>(?:\.base_layer)*)\.lora_(?P<part>(?:embedding_)?[AB]|magnitude_vector)"
    r"(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)
_WRAPPERS = re.compile(
    r"(?<!token_adapter)\.(?:base_layer|modules_to_save(?:\.default)?)(?=\.)|(?<=_delta)\.default$"
)


def recognise(path: Location) -> Location | None:
    folder = (
        path.parent if path.name.startswith("adapter_") and path.is_file() else automodel.model_folder(path)
    )
    return folder if ADAPTER_CONFIG in folder.names() else None


def adapter_file(path: Location, folder: Location) -> Location | None:
    if path.is_file() and path.name != ADAPTER_CONFIG:
        return path
    return next((folder / name for name in ADAPTER_FILES if name in folder.names()), None)


def has_values(folder: Location) -> bool:
    tensors = read_weights_file(file, Ledger()) if (file := adapter_file(folder, folder)) else {}
    return bool(tensors) and all(tensor.size for tensor in tensors.values())


def adapters_in(folder: Location) -> dict[str, Location]:
    """peft saves the adapter called `default` at the top, and each other in a folder of its name."""
    inner = (name for name in folder.names() if not name.startswith("checkpoint-"))
    places = {"default": folder} | {name: folder / name for name in islice(inner, _MOST_FOLDERS)}
    return {
        name: place for name, place in places.items() if place.is_dir() and ADAPTER_CONFIG in place.names()
    }


def _chosen(path: Location, ledger: Ledger) -> Location:
    if (folder := recognise(path)) and ledger.pick is None:
        return folder
    found = adapters_in(folder or path)
    if name := ledger.picked(found, "adapters") if found else None:
        return found[name]
    if len(found) > 1:
        raise ReloomError(
            f"{path} holds several adapters: {some(sorted(found))}. Choose one with --pick NAME."
        )
    return next(iter(found.values()), path.parent)


def read(path: Location, request: Request, ledger: Ledger) -> Adapter:
    folder = _chosen(path, ledger)
    automodel.require_finished(folder)
    keys = {**automodel.adapter_keys(folder), **read_json(folder / ADAPTER_CONFIG)}
    own = {key: value for key, value in request.overrides.items() if key in ADAPTER_KEYS}
    if "peft_type" not in keys and "lora_parameters" in keys:
        raise ReloomError(
            f"{folder} has the config of an MLX adapter, whose adapters.safetensors the layout mlx-lora reads."
        )
    config = AdapterConfig.checked({key: keys[key] for key in keys if key not in UNSLOTH_KEYS} | own, folder)
    if not (file := adapter_file(path, folder)):
        raise ReloomError(f"{folder} is a PEFT adapter that lacks its {ADAPTER_FILES[0]}.")
    for each in (
        file,
        *(folder / name for name in TRAINED_IN_FULL if name in folder.names() and ledger.admits(name)),
    ):
        ledger.add(read_weights_file(each, ledger))
    adapter = as_source(in_pefts_order(adapter_from(ledger, config), keys))
    if keys.keys() & set(UNSLOTH_KEYS):  # Its moments have Unsloth's order.
        return adapter
    return replace(
        adapter, resumed=partial(with_trainer_state, folder=folder, request=request, ledger=ledger)
    )


def as_source(lora: Lora) -> Adapter:
    name, revision = map(lora.config.keys.get, ("base_model_name_or_path", "revision"))
    return Adapter(on=lambda base: lora, recorded_base=name, revision=revision, own_keys=ADAPTER_KEYS)


def adapter_from(ledger: Ledger, config: AdapterConfig) -> Lora:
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


def whole_adapter(config: AdapterConfig, updates: list[Update], whole: Whole) -> Lora:
    for update in updates:
        _require_whole(update, config)
    return Lora(config, updates, whole)


def _require_whole(update: Update, config: AdapterConfig) -> None:
    kind = "embedding_" if any(part.startswith("embedding_") for part in update.parts) else ""
    wanted = [f"{kind}A", f"{kind}B"]
    wanted += ["magnitude_vector"] * config.has("use_dora")
    wanted += ["B.bias"] * (config.has("lora_bias") and not kind)
    if lacking := [f"lora_{part}" for part in wanted if part not in update.parts]:
        raise ReloomError(f"The adapter of {update.module} lacks its {some(lacking)}.", code="damaged")
    if spare := [name for part, name in update.names.items() if part not in wanted]:
        raise ReloomError(f"The adapter holds {some(spare)}, which its {ADAPTER_CONFIG} does not call for.")
