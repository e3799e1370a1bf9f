"""Finds the checkpoint that a path stands for: the engine's folder, one tag, any file in it, or a bare file."""

import glob
import re
from dataclasses import dataclass

from reloom.errors import ReloomError, some
from reloom.layouts.bert_config import CONFIG
from reloom.layouts.deepspeed.names import MARKS, Layers
from reloom.layouts.saves import Save, ahead_of, tracked_name, unfinished_torch_file
from reloom.storage.location import Location

TRACKER, UNIVERSAL_TRACKER = "latest", "latest_universal"
MODEL_FILE = "mp_rank_00_model_states.pt"
FILES = (TRACKER, CONFIG, "config.json")

# These keys tell a file's rank, or what it is of a weight.
IDENTITY = re.compile(r"pp_rank_[0-9]+|^(fp32|exp_avg_sq|exp_avg)\b")

_STATES = re.compile(r"(mp_rank|(bf16_)?zero_pp_rank|layer|expert|expp_rank)_[0-9].*(model|optim)_states\.pt")
_RANK_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_([0-9]{1,9})_mp_rank_00_(model|optim)_states\.pt")
_UNIVERSAL_FILES = ("optimizer_state.pt", "*/fp32.pt", "*/exp_avg.pt", "*/exp_avg_sq.pt", "*/step.pt")
_USUAL_TAGS = ("global_step", "epoch")
_BARE_FILES = ("model.safetensors", "pytorch_model.bin")
_HEAD_BYTES = 1 << 18  # every container has its names first
_PARALLEL = {
    "expert": re.compile(r"(layer_[0-9]+_)?expert_[0-9]+_.*|expp_rank_.*"),
    "pipeline": re.compile(r"layer_[0-9]+-.*"),
    "tensor": re.compile(r".*mp_rank_(?!00)[0-9]+_(model|optim)_states\.pt"),
}


def recognise_engine(path: Location) -> Location | None:
    folder = _folder(path)
    if _states(folder):
        return root_of(folder)
    return folder if _tags(folder) else None


def is_universal(tag: Location) -> bool:
    return "zero" in tag.names() and (tag / "zero").is_dir()


def recognise_universal(path: Location) -> Location | None:
    root = recognise_engine(path)
    return root if root and is_universal(tag_folder(path)) else None


def recognise_bert(layers: Layers, path: Location) -> Location | None:
    root = recognise_engine(path)
    if root:
        tag = tag_folder(path)
        file = next((tag / name for name in _states(tag) if name.endswith("model_states.pt")), None)
    else:
        file = bare_file(path)
    if file and file.is_file() and MARKS[layers].encode() in file.head(_HEAD_BYTES):
        return root or file.parent
    return None


def bare_file(path: Location) -> Location:
    folder = _folder(path)
    return next((folder / name for name in _BARE_FILES if (folder / name).is_file()), path)


def _folder(path: Location) -> Location:
    is_inside = path.name in (TRACKER, UNIVERSAL_TRACKER, CONFIG) or _STATES.fullmatch(path.name)
    return path.parent if is_inside and path.is_file() else path


def _states(folder: Location) -> list[str]:
    return list(filter(_STATES.fullmatch, folder.names()))


def _tags(root: Location) -> list[str]:
    # A tag can have any name, but the engine's folder is known by its tracker or by the usual ones.
    names = root.names()
    is_tracked = TRACKER in names or UNIVERSAL_TRACKER in names
    likely = [name for name in names if is_tracked or name.startswith(_USUAL_TAGS)]
    return [name for name in likely if _states(root / name)]


def saves(run: Location) -> list[Save]:
    tags = _tags(run)
    newest = tracked_name(run / TRACKER) if tags else ""
    return [
        Save(
            run / tag,
            ahead_of(run / TRACKER, newest, tag) or _unfinished(run / tag, is_tracked=bool(newest)),
            tuple(glob.escape(f"{tag}/{name}") for name in _states(run / tag))
            + tuple(
                f"{glob.escape(tag)}/zero/{name}" for name in _UNIVERSAL_FILES if is_universal(run / tag)
            ),
        )
        for tag in tags
    ]


def _unfinished(tag: Location, is_tracked: bool) -> str:
    names = _states(tag)
    # The model's file is written first, and by itself it would read as a save of the module's own weights.
    is_tracked = is_tracked or is_universal(tag)
    if not is_tracked and not any(name.endswith("optim_states.pt") for name in names):
        return f"there is no {TRACKER} file"
    return unfinished_torch_file([tag / name for name in names])


def root_of(tag: Location) -> Location:
    """Gives the folder that holds the config, or would."""
    is_complete = any((tag / name).is_file() for name in (CONFIG, "config.json"))
    is_tracked = any((tag.parent / name).is_file() for name in (TRACKER, UNIVERSAL_TRACKER))
    is_tag = (is_tracked or tag.name.startswith(_USUAL_TAGS)) and _states(tag)
    return tag.parent if is_tag and not is_complete else tag


def tag_folder(path: Location) -> Location:
    folder = _folder(path)
    if _states(folder):
        return folder
    # Beside the run that it was made from, a Universal Checkpoint has to be named.
    is_named = path.name == UNIVERSAL_TRACKER or not (folder / TRACKER).is_file()
    tags, tracker = _tags(folder), folder / (UNIVERSAL_TRACKER if is_named else TRACKER)
    if tracker.is_file():
        newest = tracker.read_text().strip()
        if newest not in tags:
            raise ReloomError(
                f"{tracker} names {newest[:80]!r}, which holds no checkpoint. Name the folder to read: {some(tags)}."
            )
        return folder / newest
    if len(tags) != 1:
        raise ReloomError(f"{folder} has no {TRACKER} file. Name the folder to read: {some(tags)}.")
    return folder / tags[0]


@dataclass(frozen=True)
class TagFiles:
    models: list[Location]  # by rank in stage 3; otherwise one
    optimizers: list[Location]  # by rank


def tag_files(tag: Location) -> TagFiles:
    names = _states(tag)
    for kind, pattern in _PARALLEL.items():
        if found := list(filter(pattern.fullmatch, names)):
            refuse_parallel(kind, tag, f"it holds {found[0]}")
    models, optimizers = _by_rank(tag, names, "model"), _by_rank(tag, names, "optim")
    if MODEL_FILE in names and is_universal(tag):  # the other name is there for stage 3 to find
        models = []
    if models and MODEL_FILE in names:
        raise ReloomError(f"{tag} mixes two saves: it has both {MODEL_FILE} and {models[0].name}.")
    if not models and MODEL_FILE not in names:
        raise ReloomError(f"{tag} lacks {MODEL_FILE}, or in stage 3 zero_pp_rank_0_{MODEL_FILE}.")
    return TagFiles(models or [tag / MODEL_FILE], optimizers)


def refuse_parallel(kind: str, where: Location, sign: str) -> None:
    raise ReloomError(
        f"{where} is {'an' if kind == 'expert' else 'a'} {kind}-parallel DeepSpeed checkpoint ({sign}). "
        "reloom reads those that are data-parallel only, with or without ZeRO."
    )


def _by_rank(tag: Location, names: list[str], kind: str) -> list[Location]:
    files: dict[int, str] = {}
    for found in map(_RANK_FILE.fullmatch, names):
        if found and found[2] == kind and files.setdefault(int(found[1]), found[0]) != found[0]:
            raise ReloomError(f"{tag} mixes two saves: it has both {files[int(found[1])]} and {found[0]}.")
    for rank in range(len(files)):
        if rank not in files:
            raise ReloomError(f"{tag} lacks zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt.")
    return [tag / files[rank] for rank in range(len(files))]
