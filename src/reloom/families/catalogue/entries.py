"""Reads the catalogue's data, one package of transformers at a time."""

import json
from functools import cache
from pathlib import Path
from typing import Any


@cache
def _member(name: str) -> Any:
    from zipfile import ZipFile

    with ZipFile(Path(__file__).with_name("transformers.zip")) as archive:
        return json.loads(archive.read(f"{name}.json"))


def index() -> Any:
    return _member("index")


def entry(key: str) -> Any:
    """Gives a config class or a model class, such as `opt.OPTModel`."""
    return _member(key.partition(".")[0])[key]


def classes_of(model_type: object) -> dict[str, str]:
    """Gives the key of each class by its name. There are none for a type that transformers lacks."""
    known = index()["types"].get(model_type) if isinstance(model_type, str) else None
    return {key.partition(".")[2]: key for key in known["classes"]} if known else {}
