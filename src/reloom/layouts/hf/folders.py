"""The files of a Hugging Face checkpoint, and the saves of a Trainer's run."""

import re

from reloom.containers.text import read_json
from reloom.errors import ReloomError
from reloom.layouts.saves import Save
from reloom.layouts.shards import shard_globs
from reloom.storage.location import Location

FILES = ("config.json", *shard_globs("model.safetensors"), *shard_globs("pytorch_model.bin"))
TRAINER_SAVE = re.compile(r"checkpoint-[0-9]{1,18}")

_TRAINER_STATE = "trainer_state.json"  # the last file that a Trainer writes


def saves(run: Location) -> list[Save]:
    folders = [run / name for name in run.names() if TRAINER_SAVE.fullmatch(name)]
    return [Save(folder, _unfinished(folder)) for folder in folders if folder.is_dir()]


def _unfinished(folder: Location) -> str:
    if not (folder / _TRAINER_STATE).is_file():
        return f"it has no {_TRAINER_STATE}"
    try:
        read_json(folder / _TRAINER_STATE)
    except ReloomError:
        return f"its {_TRAINER_STATE} cannot be read"
    return ""
