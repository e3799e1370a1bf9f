"""Finds the folder of a distributed checkpoint, and tells it from Megatron's, which has the same container."""

import re

from reloom.containers.dcp import METADATA
from reloom.containers.dcp_safetensors import SHARD
from reloom.layouts import automodel
from reloom.layouts.one_save import being_rewritten
from reloom.layouts.saves import Save
from reloom.storage.location import Location

FILES = ("config.json", METADATA, "__[0-9]*_[0-9]*.distcp")
TRAINER_MODEL, TRAINER_OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"

_MEGATRON_FILES = {"metadata.json", "common.pt", "run_config.yaml"}
_MEGATRON_KEYS = re.compile(
    rb"embedding\.word_embeddings|self_attention\.linear_|layers\.([0-9]+\.)?mlp\.linear_fc|_extra_state/"
)
_CONSOLIDATED = re.compile(r"(model|pytorch_model)([.-].*)?\.(safetensors|bin)(\.index\.json)?")
_SAVE = re.compile(r"step[-_][0-9]{1,18}")
_HEAD_BYTES = 1 << 18  # the keys come first


def weights_folder(path: Location) -> Location:
    if path.name == METADATA or path.name.endswith(".distcp") or SHARD.fullmatch(path.name):
        return path.parent
    if save := automodel.save_at(path):
        return save / automodel.MODEL
    names = path.names()
    if any(map(_CONSOLIDATED.fullmatch, names)):
        return path
    return next((path / name for name in (TRAINER_MODEL, "sharded") if name in names), path)


def recognise(path: Location) -> Location | None:
    folder = weights_folder(path)
    names = folder.names()
    if _MEGATRON_FILES & set(names) or any(map(_CONSOLIDATED.fullmatch, names)):
        return None
    if METADATA in names and has_keys(folder, _MEGATRON_KEYS):
        return None
    if any(name.endswith(".distcp") or SHARD.fullmatch(name) for name in names):
        is_inner = folder.name in (TRAINER_MODEL, "sharded") or automodel.save_at(folder)
        return folder.parent if is_inner else folder
    return None


def automodel_folders(path: Location) -> list[Location]:
    """NeMo Automodel keeps the run's config and tokenizer there."""
    return [weights_folder(path) / automodel.METADATA]


def has_keys(folder: Location, marks: re.Pattern[bytes]) -> bool:
    return bool(marks.search((folder / METADATA).head(_HEAD_BYTES)))


def saves(run: Location) -> list[Save]:
    """torch writes the metadata once every rank's data is there."""
    found = {name: (run / name).names() for name in run.names() if _SAVE.fullmatch(name)}
    return automodel.saves(run) or [
        Save(run / name, being_rewritten(run / name) if METADATA in names else f"it has no {METADATA}")
        for name, names in found.items()
        if any(file.endswith(".distcp") for file in names)
    ]
