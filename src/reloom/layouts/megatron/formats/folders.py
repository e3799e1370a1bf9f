"""Finds the iteration that a path stands for: a run's folder, one iteration, or any file inside."""

import re

from reloom.containers.dcp import METADATA
from reloom.errors import ReloomError, some
from reloom.layouts.one_save import being_rewritten
from reloom.layouts.saves import Save, ahead_of, tracked_name, unfinished_torch_file
from reloom.storage.location import Location
from reloom.tensor.output import OutputFile

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # the one name that Megatron loads without optimizer or random state
RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2,6})(?:_([0-9]{3,6}))?(?:_([0-9]{3,6}))?")

_ITERATION = re.compile(rf"iter_[0-9]+|{RELEASE}")
_OWN_FILE = re.compile(rf"{TRACKER}|\.metadata|metadata\.json|common\.pt|run_config\.yaml|.*\.distcp")
_RANK_FILES = ("mp_rank_*/model_optim_rng.pt", "mp_rank_*/model_rng.pt")
_IN_A_SAVE = (
    METADATA,
    "metadata.json",
    "common.pt",
    "run_config.yaml",
    "__*.distcp",
    "mp_rank_*/distrib_optim.pt",
)


def recognise_dist(path: Location) -> Location | None:
    folder = iteration_folder(path)
    names = folder.names()
    is_dist = METADATA in names or any(name.endswith(".distcp") for name in names)
    return _run_folder(folder) if is_dist or {"metadata.json", "common.pt"} <= set(names) else None


def recognise_ranks(path: Location) -> Location | None:
    folder = iteration_folder(path)
    return _run_folder(folder) if any(map(RANK_FOLDER.fullmatch, folder.names())) else None


def _run_folder(iteration: Location) -> Location:
    return iteration.parent if _ITERATION.fullmatch(iteration.name) else iteration


def iteration_folder(path: Location) -> Location:
    """Gives the folder that holds the weights, if `path` belongs to a Megatron run; otherwise `path`."""
    if _OWN_FILE.fullmatch(path.name) or (RANK_FOLDER.fullmatch(path.parent.name) and path.is_file()):
        path = path.parent
    if RANK_FOLDER.fullmatch(path.name):
        return path.parent
    names = path.names()
    iterations = [name for name in names if _ITERATION.fullmatch(name)]
    if "config.json" in names and TRACKER not in names:
        return path
    if TRACKER in names and (iterations or "config.json" not in names):
        return _tracked(path, iterations)
    if len(iterations) > 1:
        raise ReloomError(f"{path} has no {TRACKER}. Name one of its iterations: {some(iterations)}.")
    return path / iterations[0] if iterations else path


def _tracked(run: Location, iterations: list[str]) -> Location:
    text = (run / TRACKER).read_text().strip()
    if not re.fullmatch(rf"[0-9]{{1,18}}|{RELEASE}", text):
        raise ReloomError(
            f"{run / TRACKER} should hold an iteration number or {RELEASE!r}, not {text[:40]!r}."
        )
    name = text if text == RELEASE else f"iter_{int(text):07d}"
    if name not in iterations:
        raise ReloomError(
            f"{run / TRACKER} names {name}, which is missing. There is: {some(iterations) or 'none'}."
        )
    return run / name


def tokenizer_folders(path: Location) -> list[Location]:
    return [iteration_folder(path) / "tokenizer"]


def saves(run: Location) -> list[Save]:
    names = [name for name in run.names() if _ITERATION.fullmatch(name) and (run / name).is_dir()]
    newest = tracked_name(run / TRACKER) if names else ""
    newest = "0" if newest == RELEASE else newest
    return [
        Save(
            run / name,
            ahead_of(run / TRACKER, newest, name) or _unfinished(run / name),
            tuple(f"{name}/{glob}" for glob in (*_IN_A_SAVE, *_RANK_FILES)),
        )
        for name in names
    ]


def _unfinished(iteration: Location) -> str:
    names = iteration.names()
    ranks = list(filter(RANK_FOLDER.fullmatch, names))
    if not ranks or METADATA in names:  # which torch writes once every rank's data is there
        return being_rewritten(iteration) if METADATA in names else f"it has no {METADATA}"
    files = iteration.matching(_RANK_FILES)
    if empty := set(ranks) - {name.partition("/")[0] for name in files}:
        return f"{min(empty)} holds no model"
    return unfinished_torch_file([iteration / name for name in files])


def tracker_file(tracked: str) -> OutputFile:
    return OutputFile(TRACKER, [tracked.encode()], makes_loadable=True)
