"""Finds the flags that a save was made with: in its own record, in the run's log, or in a file that the user names."""

import re
from collections.abc import Mapping
from typing import Any

from reloom.containers.tensorboard import logged_texts
from reloom.containers.text import read_json, read_yaml
from reloom.errors import ReloomError
from reloom.layouts.maxtext.flags import DEFAULTS, known_flags
from reloom.layouts.maxtext.folders import SAVES, record_of
from reloom.storage.location import Location

GIVEN = "maxtext_flags"  # `read_config` hands a YAML file's flags to `read` under this key.
OWN = "reloom"  # reloom records what it wrote under this key of a save's custom metadata.

_EVENTS = re.compile(r"events\.out\.tfevents\.([0-9]{1,12})\b.*")
_MOST_BASES = 8


def read_config(file: Location) -> Mapping[str, Any]:
    return {GIVEN: _in_yaml(file)} if file.name.endswith((".yml", ".yaml")) else read_json(file)


def _in_yaml(file: Location) -> dict[str, Any]:
    stated = read_yaml(file)
    for _ in range(_MOST_BASES):
        base = stated.pop("base_config", None)
        if not isinstance(base, str) or base.rpartition("/")[2] == "base.yml":
            break
        stated = read_yaml(file.parent / base) | stated
    flags = known_flags(stated, file)
    if "base_emb_dim" not in flags:
        raise ReloomError(
            f"{file} does not have the model's sizes. Name MaxText's own file for the model, which is "
            "configs/models/NAME.yml, or the model's config.json."
        )
    # MaxText chooses such a file by the model's name, and that name selects a rope, a routing or a scale too.
    return {"model_name": file.name.rpartition(".")[0].lower()} | flags


def own_record(save: Location) -> dict[str, Any]:
    match record_of(save):
        case {"custom_metadata": dict(custom)} if isinstance(custom.get(OWN), dict):
            return dict(custom[OWN])
    return {}


def recorded_flags(save: Location) -> tuple[dict[str, Any], str]:
    """Gives all the flags and where they were found, or nothing."""
    if isinstance(own := own_record(save).get("flags"), dict):
        return DEFAULTS | known_flags(own, save), "the save"
    if save.parent.name != SAVES:
        return {}, ""
    run = save.parent.parent
    for log in _logs_before(save, run / "tensorboard"):
        if "decoder_block" in (texts := logged_texts(log)):
            return DEFAULTS | known_flags(texts, log), f"the run's log {log.name.split('.')[3]}"
    if (file := run / "config.yml").is_file() and "decoder_block" in (
        found := known_flags(read_yaml(file), file)
    ):
        return DEFAULTS | found, "the run's config.yml"
    return {}, ""


def _logs_before(save: Location, folder: Location) -> list[Location]:
    """Each start of a run begins a log, and may change flags. The one that was begun last before the save counts."""
    saved_at = record_of(save).get("init_timestamp_nsecs")
    names = folder.matching(["events.*", "*/events.*"])
    begun = {name: int(found[1]) for name in names if (found := _EVENTS.fullmatch(name.rpartition("/")[2]))}
    if type(saved_at) is not int:
        return [folder / name for name in begun] if len(begun) == 1 else []
    earlier = sorted((when, name) for name, when in begun.items() if when * 10**9 <= saved_at)
    return [folder / name for _, name in earlier[-1:]]
