"""The folders of a NeMo Automodel run. A save has its weights or its adapter in `model`, and its state in `optim`."""

import os
import re

from reloom.containers.text import read_json, read_yaml
from reloom.errors import ReloomError
from reloom.layouts.saves import Save, tracked_name
from reloom.model.config import Config
from reloom.model.tokens import mapping
from reloom.storage.location import Location

MODEL, OPTIMIZER, METADATA, CONSOLIDATED = "model", "optim", ".hf_metadata", "consolidated"
ADAPTER_NOTES = "automodel_peft_config.json"

_SAVE = re.compile(r"epoch_[0-9]{1,18}_step_[0-9]{1,18}")
_LATEST, _UNFINISHED, _RECIPE = "LATEST", ".incomplete", "config.yaml"
_BASE = "pretrained_model_name_or_path"
# These arguments of `from_pretrained` choose kernels and dtypes. Any other may override the base's config.
_HARMLESS = """_target_ torch_dtype dtype attn_implementation use_liger_kernel use_sdpa_patching sdpa_method force_hf
    trust_remote_code backend cache_dir token local_files_only use_cache is_meta_device output_hidden_states revision"""


def _is_save(folder: Location) -> bool:
    """A save that was renamed, or is named by a link, is known by its files."""
    names = folder.names()
    if _SAVE.fullmatch(folder.name) and _UNFINISHED in names:
        return True
    if MODEL not in names or "config.json" in names or not (folder / MODEL).is_dir():
        return False
    is_marked = _SAVE.fullmatch(folder.name) or {"losses.json", _RECIPE} <= {*names}
    return bool(is_marked or {METADATA, ADAPTER_NOTES} & {*(folder / MODEL).names()})


def saves(run: Location) -> list[Save]:
    folders = (run / name for name in run.names() if _SAVE.fullmatch(name))
    return [Save(folder, _unfinished(folder)) for folder in folders if _is_save(folder)]


def _unfinished(save: Location) -> str:
    """Earlier releases leave no mark, and write the recipe last."""
    if _UNFINISHED in save.names():
        return f"it is marked {_UNFINISHED}"
    return "" if _RECIPE in save.names() else f"it has no {_RECIPE}"


def save_at(path: Location) -> Location | None:
    """Gives the save that `path` is, that has it as its `model`, or that is the latest of this run."""
    if path.name == MODEL and _is_save(path.parent):
        return path.parent
    if _is_save(path):
        return _behind_link(path)
    if not (whole := [save for save in saves(path) if not save.unfinished]):
        return None
    latest = tracked_name(path / f"{_LATEST}.txt") or _behind_link(path / _LATEST).name
    return max(whole, key=lambda save: (save.name == latest, save.number or 0)).path


def _behind_link(folder: Location) -> Location:
    """The run moves its links while a conversion reads."""
    is_link = folder.is_local and os.path.islink(folder.path) and _SAVE.fullmatch(os.readlink(folder.path))
    return folder.parent / os.readlink(folder.path) if is_link else folder


def model_folder(path: Location) -> Location:
    """Gives `path` itself if it is nothing of Automodel's."""
    return save / MODEL if (save := save_at(path)) else path


def require_finished(path: Location) -> None:
    if (save := save_at(path)) and _UNFINISHED in save.names():
        raise ReloomError(f"{save} is not complete: {_unfinished(save)}.", code="unfinished_save")


def base_of(path: Location) -> str | None:
    """A save in torch's format has no config, but its recipe names the model that the run started from."""
    save = save_at(path)
    if not save or _RECIPE not in save.names() or METADATA in (save / MODEL).names():
        return None
    if any("config.json" in folder.names() for folder in (save / MODEL, save.parent)):
        return None
    model = mapping(mapping(read_yaml(save / _RECIPE)).get("model"))
    if not isinstance(name := model.get(_BASE), str) or model.keys() - {_BASE, *_HARMLESS.split()}:
        return None
    return f"{name}@{model['revision']}" if model.get("revision") and not os.path.exists(name) else name


def adapter_keys(folder: Location) -> Config:
    """Gives what Automodel leaves out of adapter_config.json: which peft's form its stacks of experts have."""
    notes = read_json(folder / ADAPTER_NOTES) if ADAPTER_NOTES in folder.names() else {}
    form = notes.get("paramwrapper_layout")
    return {"peft_version": form.removeprefix("peft-")} if isinstance(form, str) else {}
