"""Turns what a user typed into a location, downloading from the Hugging Face Hub if it is a model's id."""

import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from reloom.containers.text import read_json
from reloom.errors import ReloomError
from reloom.layouts.hf.reading import WEIGHT_FILES
from reloom.layouts.peft.reading import ADAPTER_CONFIG, ADAPTER_FILES
from reloom.opening.companions import PATTERNS, module_folders
from reloom.storage.location import Location
from reloom.storage.urls import without_credentials

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>.+))?", re.ASCII)
_PADDLE_FILES = ("model_state.pdparams", "model_state.pdparams.index.json")
# Every download asks for these too, since the Hub's client complains when nothing matches.
_CONFIGS = ("config.json", "model_config.json", ADAPTER_CONFIG)


def is_hub_id(path: object) -> bool:
    hub_id = _HUB_ID.fullmatch(path) if isinstance(path, str) else None
    return hub_id is not None and not os.path.lexists(hub_id["repo"].partition("/")[0])


def locate(
    path: str | os.PathLike[str] | Location, *, weights: bool = True, download: bool = True
) -> Location:
    """`path`, or, if it is `owner/name[@revision]` and no such folder is here, that model in the Hub's cache.

    Without `download`, it is the model on the Hub itself, of which only what is asked for is fetched.
    """
    if not is_hub_id(path) or not (hub_id := _HUB_ID.fullmatch(str(path))):
        return _snapshot_in(Location.of(path))
    from huggingface_hub import constants

    with _asking_the_hub(hub_id[0]):
        if not download and not constants.HF_HUB_OFFLINE:
            return _on_the_hub(hub_id)
        folder = _download(hub_id, ["*.py", *PATTERNS])
        inner = [glob for glob in PATTERNS if "/" in glob] + [f"{name}/*" for name in module_folders(folder)]
        _download(hub_id, inner)
        is_adapter = (folder / ADAPTER_CONFIG).is_file()
        wanted = ADAPTER_FILES if is_adapter else (*WEIGHT_FILES, *_PADDLE_FILES)
        for name in wanted if weights else ():
            if (_download(hub_id, [name], shown=not name.endswith(".json")) / name).is_file():
                shards = read_json(folder / name).get("weight_map") if name.endswith(".json") else None
                if isinstance(shards, dict):
                    _download(hub_id, sorted({glob.escape(str(s)) for s in shards.values()}), shown=True)
                break
    return folder.afresh()


def _snapshot_in(path: Location) -> Location:
    """`path`, or its main revision if it is a model's folder in the Hub's cache."""
    if path.name.startswith("models--") and (main := path / "refs" / "main").is_file():
        return path / "snapshots" / main.read_text().strip()
    return path


def _on_the_hub(hub_id: re.Match[str]) -> Location:
    from huggingface_hub import model_info

    # By its commit, so that all files are of one revision. This also says why, if there is no such model.
    commit = model_info(hub_id["repo"], revision=hub_id["revision"]).sha or "main"
    return Location.of(f"hf://{hub_id['repo']}@{quote(commit)}")


def _download(hub_id: re.Match[str], patterns: Sequence[str], shown: bool = False) -> Location:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class OneBar(tqdm):
        """Of the Hub's bars for files, bytes received and bytes stored, the last, and only on a terminal."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            is_wanted = (
                shown and options.get("unit") == "B" and not options.get("name", "").endswith("transfer")
            )
            options |= {"desc": "Downloading", "bar_format": None, "leave": False, "delay": 0.2}
            super().__init__(*arguments, **options | {"disable": None if is_wanted else True})  # type: ignore[no-untyped-call]
            bars.append(self)

        def set_description(self, *_: Any, **__: Any) -> None:
            """The Hub announces the end with this, which would draw a bar for what was cached."""

    bars: list[Any] = []
    try:
        folder = snapshot_download(
            hub_id["repo"],
            revision=hub_id["revision"],
            allow_patterns=[*patterns, *_CONFIGS],
            ignore_patterns=None if all("/" in pattern for pattern in patterns) else "*/*",
            tqdm_class=OneBar,
        )
    finally:
        for bar in bars:
            bar.close()
    return Location.of(folder)


@contextmanager
def _asking_the_hub(name: str) -> Iterator[None]:
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    if level == logging.WARNING:  # its default, at which it warns of each file that is tried and not there
        logger.setLevel(logging.ERROR)
    try:
        yield
    except ReloomError:
        raise
    except Exception as error:  # its errors share no base class, and vary with its HTTP client
        reason = without_credentials(" ".join(str(error).split()))[:300]
        raise ReloomError(
            f"{name} is not a path here, and the Hub did not give it: {reason}", code="not_found"
        ) from None
    finally:
        logger.setLevel(level)
