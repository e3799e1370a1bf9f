"""Turns what a user typed into a location, downloading from the Hugging Face Hub if it is a model's id."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote

from reloom.containers.text import read_json
from reloom.errors import ReloomError
from reloom.layouts.consolidated.folders import PARAMS, SAFETENSORS
from reloom.layouts.hf.reading import WEIGHT_FILES
from reloom.layouts.peft.reading import ADAPTER_CONFIG, ADAPTER_FILES, TRAINED_IN_FULL
from reloom.layouts.shards import INDEX
from reloom.model.tokens import MORE_TEMPLATES, mapping
from reloom.opening.companions import IN_A_MODULE, KNOWN, LEGAL, module_folders, named_in
from reloom.storage.location import Location
from reloom.storage.threads import in_threads
from reloom.storage.urls import without_credentials

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>.+))?", re.ASCII)
_PADDLE_FILES = ("model_state.pdparams", "model_state.pdparams.index.json")
_CONFIGS = ("config.json", ADAPTER_CONFIG, "model_config.json", PARAMS)
# Where nothing is listed, each costs a request.
_USUAL_LEGAL = (
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
)
_AT_ONCE = 8


def is_hub_id(path: object) -> bool:
    hub_id = _HUB_ID.fullmatch(path) if isinstance(path, str) else None
    return hub_id is not None and not os.path.lexists(hub_id["repo"].partition("/")[0])


def locate(
    path: str | os.PathLike[str] | Location, *, weights: bool = True, download: bool = True
) -> Location:
    """Gives `path`, or, if it is `owner/name[@revision]` and no such folder is here, that model in the Hub's cache.

    Without `download`, it is the model on the Hub itself, of which only what is asked for is fetched.
    """
    if not is_hub_id(path) or not (hub_id := _HUB_ID.fullmatch(str(path))):
        return _snapshot_in(Location.of(path))
    from huggingface_hub import constants, list_repo_files, model_info
    from huggingface_hub.errors import HfHubHTTPError

    repo, revision = hub_id["repo"], hub_id["revision"]
    with _asking_the_hub(hub_id[0]):
        if not download and not constants.HF_HUB_OFFLINE:
            with suppress(HfHubHTTPError):  # Reading in place needs a tree listing, which some mirrors lack.
                commit = model_info(repo, revision=revision).sha or "main"
                list_repo_files(repo, revision=commit)
                return Location.of(f"hf://{repo}@{quote(commit)}")
        return _Snapshot(repo, revision).filled(weights)


def _snapshot_in(path: Location) -> Location:
    """Gives `path`, or its main revision if it is a model's folder in the Hub's cache."""
    if path.name.startswith("models--") and (main := path / "refs" / "main").is_file():
        return path / "snapshots" / main.read_text().strip()
    return path


class _Snapshot:
    """One commit of a model in the Hub's cache. Its files are fetched by name, since a mirror may not list them."""

    def __init__(self, repo: str, revision: str | None) -> None:
        from huggingface_hub import model_info
        from huggingface_hub.errors import HfHubHTTPError

        self.repo, self.revision = repo, revision
        self.listed: list[str] | None = None
        if not (config := next(filter(None, map(self._file, _CONFIGS)), None)):
            raise FileNotFoundError(f"It has no {_CONFIGS[0]}, or cannot be reached.")
        self.folder = Location.of(config).parent
        self.revision = self.folder.name  # The cache names the folder after the commit.
        try:
            self.listed = [
                file.rfilename for file in model_info(repo, revision=self.revision).siblings or ()
            ] or None
        except HfHubHTTPError:
            pass
        except Exception:  # Without a connection, what is cached must do, as it does for transformers.
            self.listed = self.folder.matching(["*", "*/*"])

    def filled(self, weights: bool) -> Location:
        self._fetch([*_CONFIGS, "hf_quant_config.json", *KNOWN, *(LEGAL if self.listed else _USUAL_LEGAL)])
        modules = module_folders(self.folder.afresh())
        inner = (*(f"{module}/" for module in modules), MORE_TEMPLATES)
        usual = [f"{module}/{name}" for module in modules for name in IN_A_MODULE]
        self._fetch(name for name in self.listed or usual if name.startswith(inner) or "_tokenizer/" in name)
        asked: set[str] = set()
        while code := named_in(self.folder.afresh()) - asked:
            self._fetch(code)
            asked |= code
        is_adapter = (self.folder / ADAPTER_CONFIG).is_file()
        if weights and is_adapter:
            self._fetch([*TRAINED_IN_FULL, "value_head.safetensors", "value_head.bin"])
        wanted = (
            ADAPTER_FILES if is_adapter else (*WEIGHT_FILES, *_PADDLE_FILES, SAFETENSORS, SAFETENSORS + INDEX)
        )
        if weights and (name := next((name for name in wanted if self._fetch([name])), "")).endswith(".json"):
            self._fetch(
                {
                    str(shard)
                    for shard in mapping(read_json(self.folder.afresh() / name).get("weight_map")).values()
                }
            )
        return self.folder.afresh()

    def _fetch(self, names: Iterable[str]) -> bool:
        wanted = [name for name in names if self.listed is None or name in self.listed]
        return any([path for _, path in in_threads(self._file, wanted, _AT_ONCE)])  # noqa: C419

    def _file(self, name: str) -> str | None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import (
            HfHubHTTPError,
            LocalEntryNotFoundError,
            RepositoryNotFoundError,
            RevisionNotFoundError,
        )

        try:
            return hf_hub_download(self.repo, name, revision=self.revision)
        except (RepositoryNotFoundError, RevisionNotFoundError):
            raise
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            # A mirror's plain 404 comes as the cause of another error. Any other failure would lose a file.
            answers = (getattr(each, "response", None) for each in (error, error.__cause__))
            is_absent = any(answer is not None and answer.status_code == 404 for answer in answers)
            if name in (self.listed or ()) or not (
                is_absent or (name in _CONFIGS and isinstance(error, LocalEntryNotFoundError))
            ):
                raise
            return None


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
        reason = without_credentials(" ".join(str(error.__cause__ or error).split()))[:300]
        raise ReloomError(
            f"{name} is not a path here, and the Hub did not give it: {reason}", code="not_found"
        ) from None
    finally:
        logger.setLevel(level)
