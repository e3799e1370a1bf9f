"""Finds a run's weights and config from whichever of its folders or files the user names."""

import glob

from reloom.containers.oneflow import MARKER, PICKLE, is_oneflow
from reloom.containers.torch_file import is_torch_file
from reloom.errors import ReloomError, some
from reloom.layouts.saves import Save, ahead_of, tracked_name
from reloom.storage.location import Location

CONFIG = "config.yaml"
TRACKER = "last_checkpoint"
WEIGHTS = "model"
FILES = (TRACKER, CONFIG)

_IN_WEIGHTS = ("", f"/{PICKLE}", f"/{MARKER}", "/*/meta", "/*/out")


def recognise(path: Location) -> Location | None:
    if path.name.endswith(".py") and path.is_file():  # to be refused with its cause
        return path.parent if b"libai" in path.head(1 << 16) else None
    path = _folder_or_container(path)
    if _is_weights(path):
        return run_folder(path)
    if _is_checkpoint(path):
        return run_folder(path / WEIGHTS)
    return path if _checkpoints(path) else None


def _folder_or_container(path: Location) -> Location:
    return path.parent if path.name in (CONFIG, TRACKER, PICKLE, MARKER) else path


def _is_weights(path: Location) -> bool:
    # Later OneFlow releases also load a torch file that is put in the place of their own.
    is_in_run = path.name == WEIGHTS and (path.parent.parent / TRACKER).is_file()
    return is_oneflow(path) or (is_in_run and path.is_file() and is_torch_file(path))


def _is_checkpoint(folder: Location) -> bool:
    return _is_weights(folder / WEIGHTS)


def _checkpoints(run: Location) -> list[str]:
    names = run.names()
    likely = names if TRACKER in names else [name for name in names if name.startswith("model_")]
    return [name for name in likely if _is_checkpoint(run / name)]


def run_folder(weights: Location) -> Location:
    """Gives the folder that holds the config, or would."""
    checkpoint = weights.parent
    above = [checkpoint, checkpoint.parent] if weights.name == WEIGHTS else [checkpoint]
    return next((folder for folder in above if (folder / CONFIG).is_file()), checkpoint)


def weights_at(path: Location) -> Location:
    path = _folder_or_container(path)
    if path.is_file() or _is_weights(path):
        return path
    if _is_checkpoint(path):
        return path / WEIGHTS
    present, tracker = _checkpoints(path), path / TRACKER
    if tracker.is_file():
        newest = tracker.read_text().strip()
        if not newest or not _is_checkpoint(path / newest):
            raise ReloomError(
                f"{tracker} names {newest[:80]!r}, which holds no model. Name the folder to read: {some(present)}."
            )
        return path / newest / WEIGHTS
    if len(present) != 1:
        raise ReloomError(f"{path} has no {TRACKER}. Name the folder to read: {some(present)}.")
    return path / present[0] / WEIGHTS


def saves(run: Location) -> list[Save]:
    names = _checkpoints(run)
    newest = tracked_name(run / TRACKER) if names else ""
    return [
        Save(
            run / name,
            ahead_of(run / TRACKER, newest, name),
            tuple(f"{glob.escape(name)}/{WEIGHTS}{rest}" for rest in _IN_WEIGHTS),
        )
        for name in names
    ]
