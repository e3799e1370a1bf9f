"""Finds PaddleNLP's weights, and tells its safetensors from Hugging Face's, which have the same file names."""

import re

from reloom.containers.safetensors import is_safetensors
from reloom.errors import ReloomError, some
from reloom.layouts.shards import INDEX, shard_globs
from reloom.storage.location import Location

CONFIGS = ("config.json", "model_config.json")
PDPARAMS = "model_state.pdparams"
VERSION_KEY = "paddlenlp_version"
FILES = (*CONFIGS, *shard_globs(PDPARAMS), *shard_globs("model.safetensors"))

# In PaddleNLP's order of preference.
_USUAL = (f"model.safetensors{INDEX}", "model.safetensors", PDPARAMS + INDEX, PDPARAMS)
_PICKLED = re.compile(r".*\.pdparams(\.index.*\.json)?")
_SHARD = re.compile(r"(.+?)-\d+-of-\d+(\.\w+)")
_PER_RANK = re.compile(r"\.(tp\d+|pp\d+)(_\w+)?[.-]")
_FORMAT = re.compile(rb'"format"\s*:\s*"(\w+)"')
_OWN_NAME = re.compile(rb'"llama\.(layers\.\d|embed_tokens)|"(bert|ernie)\.encoder\.layers\.\d+\.linear1')
_HF_NAME = re.compile(rb'"(model|transformer)\.|encoder\.(layer|block)\.\d')
_HEAD_BYTES = 1 << 16


def recognise(path: Location) -> Location | None:
    if path.is_file() and _PICKLED.fullmatch(path.name):
        return path.parent
    if path.is_file() and path.name not in (*CONFIGS, _USUAL[0]):
        return path.parent if _is_own_safetensors(path) else None
    folder = path.parent if path.is_file() else path
    names = folder.names()
    safe = _safetensors(names)
    if safe and _is_own_safetensors(folder / safe[0]):
        return folder
    # A Hub repository may hold one model for several frameworks, under Hugging Face's config.
    is_shared = safe or any(name.startswith("pytorch_model") for name in names)
    has_pickle = any(map(_PICKLED.fullmatch, names))
    return folder if has_pickle and (not is_shared or _has_own_config(folder)) else None


def _safetensors(names: list[str]) -> list[str]:
    found = [name for name in names if name.endswith(".safetensors")]
    return [name for name in found if name.startswith("model")] or found


def _is_own_safetensors(file: Location) -> bool:
    """Only the start of the header is read, since every Hugging Face checkpoint is asked this too."""
    if not file.is_file() or not is_safetensors(file):
        return False
    head = file.head(min(_HEAD_BYTES, 8 + int.from_bytes(file.head(8), "little")))
    if _OWN_NAME.search(head):
        return True
    stated = _FORMAT.search(head)
    if stated and stated[1] not in (b"np", b"pd"):
        return False
    return _has_own_config(file.parent) or bool(stated and not _HF_NAME.search(head))


def _has_own_config(folder: Location) -> bool:
    file = config_file(folder)
    return file is not None and (file.name == CONFIGS[1] or f'"{VERSION_KEY}"'.encode() in file.read_all())


def config_file(folder: Location) -> Location | None:
    return next((folder / name for name in CONFIGS if (folder / name).is_file()), None)


def weights_in(folder: Location) -> list[str]:
    """Gives the files or indexes that may be the model, the one that PaddleNLP would load first."""
    names = folder.names()
    safe = _safetensors(names)
    if not (safe and _is_own_safetensors(folder / safe[0])):
        safe, names = [], [name for name in names if _PICKLED.fullmatch(name)]
    return [name for name in _USUAL if name in names] or safe or list(filter(_PICKLED.fullmatch, names))


def weights_at(path: Location) -> Location:
    is_named = path.is_file() and path.name not in CONFIGS
    folder = path.parent if path.is_file() else path
    found = [path.name] if is_named else weights_in(folder)
    if pieces := [name for name in found if _PER_RANK.search(name)]:
        raise ReloomError(
            f"{folder} holds each rank's piece of a model ({some(pieces)}), which reloom does not join.\n"
            "Save it whole from PaddleNLP, with merge_tensor_parallel=True or as a unified checkpoint."
        )
    if shard := next(filter(None, map(_SHARD.fullmatch, found)), None):
        index = folder / f"{shard[1]}{shard[2]}{INDEX}"
        if not index.is_file():
            raise ReloomError(f"{index} is missing, and {shard[0]} is only one shard of the model.")
        return index
    if len(found) != 1 and not (found and found[0] in _USUAL):
        raise ReloomError(f"{folder} has no {PDPARAMS}. Name the file to read: {some(found) or 'none fits'}.")
    return folder / found[0]
