"""Finds a save of OLMo-core, and the finished saves of a run."""

import re

from reloom.containers.dcp import METADATA
from reloom.layouts.dcp.folders import has_keys
from reloom.layouts.one_save import being_rewritten
from reloom.layouts.saves import Save, number_in
from reloom.storage.location import Location

WEIGHTS, CONFIG, TRAINER, FINISHED = "model_and_optim", "config.json", "train/rank0.pt", ".metadata.json"
MARKS = (f"{WEIGHTS}/{METADATA}",)
FILES = (*MARKS, f"{WEIGHTS}/__[0-9]*_[0-9]*.distcp", CONFIG, FINISHED, "train/rank[0-9]*.pt")

_OWN_KEYS = re.compile(rb"blocks\.[0-9]+\.attention\.w_(q|out)|lm_head\.w_out\.")
_SAVE = re.compile(r"step[0-9]{1,18}")


def weights_folder(path: Location) -> Location:
    if path.name == METADATA or path.name.endswith(".distcp"):
        return path.parent
    return path / WEIGHTS if WEIGHTS in path.names() else path


def top_of(folder: Location) -> Location:
    return folder.parent if folder.name == WEIGHTS else folder


def recognise(path: Location) -> Location | None:
    """Its saver takes any module, so the keys decide. Without them, reading says what is missing."""
    names = (folder := weights_folder(path)).names()
    if METADATA in names:
        return top_of(folder) if has_keys(folder, _OWN_KEYS) else None
    return top_of(folder) if folder.name == WEIGHTS and any(n.endswith(".distcp") for n in names) else None


def saves(run: Location) -> list[Save]:
    names = sorted(filter(_SAVE.fullmatch, run.names()), key=lambda name: number_in(name) or 0)
    found = {name: (run / name).names() for name in names}
    found = {n: files for n, files in found.items() if {WEIGHTS, "train"} & {*files} or recognise(run / n)}
    # A callback writes the config once the save is whole, so only the newest save can still be waiting for it.
    awaits_config = list(found)[-1:] if any(CONFIG in files for files in found.values()) else []
    return [Save(run / n, _unfinished(run / n, files, n in awaits_config)) for n, files in found.items()]


def _unfinished(save: Location, files: list[str], awaits_config: bool) -> str:
    if not ((folder := weights_folder(save)) / METADATA).is_file():
        return f"it has no {WEIGHTS}/{METADATA}"
    for name, is_due in ((FINISHED, "train" in files), (CONFIG, awaits_config)):
        if is_due and name not in files:
            return f"it has no {name}"
    return being_rewritten(folder)
