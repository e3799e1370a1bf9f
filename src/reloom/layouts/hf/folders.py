"""The files of a Hugging Face checkpoint, and the saves of a Trainer's run."""

import os
import re
from contextlib import suppress

from reloom.containers.text import read_json
from reloom.errors import ReloomError, StorageError
from reloom.layouts.saves import Save
from reloom.layouts.shards import shard_globs
from reloom.storage.location import Location

FILES = ("config.json", *shard_globs("model.safetensors"), *shard_globs("pytorch_model.bin"))
TRAINER_SAVE = re.compile(r"checkpoint-[0-9]{1,18}")

_TRAINER_STATE = "trainer_state.json"  # the last file that a Trainer writes
_SLACK_SECONDS = 2  # A copy may write small files in any order.


def saves(run: Location) -> list[Save]:
    folders = [run / name for name in run.names() if TRAINER_SAVE.fullmatch(name)]
    return [Save(folder, _unfinished(folder)) for folder in folders if folder.is_dir()]


def _unfinished(folder: Location) -> str:
    if not (folder / _TRAINER_STATE).is_file():
        return f"it has no {_TRAINER_STATE}"
    try:
        read_json(folder / _TRAINER_STATE)
    except StorageError:
        raise
    except ReloomError:
        return f"its {_TRAINER_STATE} cannot be read"
    return _being_rewritten(folder) if folder.is_local else ""


def _being_rewritten(folder: Location) -> str:
    """A restarted run writes the shards again, one by one, while the former run's last file is still there."""
    with suppress(OSError):
        ended = os.path.getmtime((folder / _TRAINER_STATE).path)
        later = [os.path.getmtime((folder / name).path) - ended for name in folder.matching(FILES[1:])]
        if later and min(later) <= 0 and max(later) > _SLACK_SECONDS:
            return f"only some of its weights were written again since its {_TRAINER_STATE}"
    return ""
