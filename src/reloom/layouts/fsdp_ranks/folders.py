"""Finds the files of one save in verl's folders: RUN/global_step_N/actor/model_world_size_W_rank_R.pt."""

import re

from reloom.errors import ReloomError, some
from reloom.layouts.saves import Save, ahead_of, number_in, tracked_name, unfinished_torch_file
from reloom.storage.location import Location

HF_FILES = "huggingface"
IDENTITY = re.compile(r"[a-z_]+_world_size_[0-9]+_rank_[0-9]+")

_RANK_FILE = re.compile(r"(model|optim|extra_state)_world_size_([1-9][0-9]{0,4})_rank_[0-9]+\.pt")
_SAVE = re.compile(r"global_step_[0-9]{1,18}")
_TRACKER = "latest_checkpointed_iteration.txt"


def ranks_folder(path: Location) -> Location:
    if _RANK_FILE.fullmatch(path.name):
        return path.parent
    names = path.names()
    is_run = _TRACKER in names and any(map(_SAVE.fullmatch, names))
    if is_run and (newest := f"global_step_{tracked_name(path / _TRACKER)}") in names:
        return ranks_folder(path / newest)
    return path / "actor" if "actor" in names else path


def recognise(path: Location) -> Location | None:
    folder = ranks_folder(path)
    return folder if _world_sizes(folder) else None


def _world_sizes(folder: Location) -> list[int]:
    found = filter(None, map(_RANK_FILE.fullmatch, folder.names()))
    return sorted({int(file[2]) for file in found if file[1] == "model"})


def rank_files(folder: Location, kind: str) -> list[Location]:
    """They are in the order of the ranks, or None if the save has no file of this kind."""
    sizes = _world_sizes(folder)
    if len(sizes) != 1:
        raise ReloomError(f"{folder} should hold the files of one world size, but has those of {sizes}.")
    wanted = [f"{kind}_world_size_{sizes[0]}_rank_{rank}.pt" for rank in range(sizes[0])]
    present = set(folder.names())
    missing = [name for name in wanted if name not in present]
    if 0 < len(missing) < len(wanted):
        raise ReloomError(f"{folder} lacks {some(missing)}.")
    return [] if missing else [folder / name for name in wanted]


def named_step(folder: Location) -> int | None:
    """Gives the step that the name of the save's folder states."""
    return next(
        (number_in(each.name) for each in (folder, folder.parent) if _SAVE.fullmatch(each.name)), None
    )


def saves(run: Location) -> list[Save]:
    folders = [run / name for name in run.names() if _SAVE.fullmatch(name) and recognise(run / name)]
    newest = tracked_name(run / _TRACKER) if folders else ""
    return [
        Save(f, ahead_of(run / _TRACKER, newest, f.name) or _unfinished(ranks_folder(f))) for f in folders
    ]


def _unfinished(folder: Location) -> str:
    world = _world_sizes(folder)[0]
    return unfinished_torch_file([folder / f"model_world_size_{world}_rank_{n}.pt" for n in range(world)])
