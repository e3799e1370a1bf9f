"""Finds the weights beside a params.json, and the other files that were published with them."""

import re

from reloom.errors import ReloomError
from reloom.layouts.shards import INDEX, shard_globs
from reloom.model.tokens import VOCABULARIES
from reloom.storage.location import Location

PARAMS, SAFETENSORS = "params.json", "consolidated.safetensors"
FILES = (PARAMS, "consolidated.[0-9][0-9].pth", "consolidated.[0-9][0-9][0-9].pth", *shard_globs(SAFETENSORS))

_RANK = re.compile(r"consolidated\.([0-9]{2,5})\.pth")
_SHARD = re.compile(r"consolidated-[0-9]+-of-[0-9]+\.safetensors")
_WHOLE = (SAFETENSORS, SAFETENSORS + INDEX, "consolidated.pth")
_OF_HUGGING_FACE = re.compile(r"(pytorch_)?model([.-].*)?\.(safetensors|bin)(\.index\.json)?")


def rank_file(rank: int) -> str:
    return f"consolidated.{rank:02d}.pth"


def _is_weights(name: str) -> bool:
    return bool(name in _WHOLE or _RANK.fullmatch(name) or _SHARD.fullmatch(name))


def recognise(path: Location) -> Location | None:
    """A folder that has Hugging Face's weights too is theirs, unless one of these files is named."""
    if (path.name == PARAMS or _is_weights(path.name)) and path.is_file():
        folder = path.parent
    elif any(map(_OF_HUGGING_FACE.fullmatch, path.names())):
        return None
    else:
        folder = path
    return folder if PARAMS in folder.names() and any(map(_is_weights, folder.names())) else None


def weight_files(path: Location) -> list[Location]:
    """Gives the file of each rank, or the one file or index that holds the whole model."""
    is_named = path.is_file() and path.name != PARAMS
    if is_named and not (_RANK.fullmatch(path.name) or _SHARD.fullmatch(path.name)):
        return [path]
    folder = path.parent if path.is_file() else path
    names = folder.names()
    whole = [name for name in _WHOLE if name in names]
    ranks = {int(found[1]): found[0] for found in map(_RANK.fullmatch, names) if found}
    if _SHARD.fullmatch(path.name) or not (whole or ranks):
        if SAFETENSORS + INDEX not in names:
            raise ReloomError(
                f"{folder / (SAFETENSORS + INDEX)} is missing, and a shard is not the whole model."
            )
        return [folder / (SAFETENSORS + INDEX)]
    if not is_named and len(found := whole + list(ranks.values())[:1]) > 1:
        raise ReloomError(f"{folder} holds both {found[0]} and {found[1]}. Name the file to read.")
    if whole and not is_named:
        return [folder / whole[0]]
    if (absent := next((rank for rank in range(len(ranks)) if rank not in ranks), None)) is not None:
        raise ReloomError(f"{folder / rank_file(absent)} is missing.", code="damaged")
    return [folder / ranks[rank] for rank in range(len(ranks))]


def published_config(folder: Location) -> Location | None:
    """On the Hub, Mistral's files lie beside Hugging Face's config, and Meta's in `original` below it."""
    folders = [folder, folder.parent] if folder.name == "original" else [folder]
    return next((each / "config.json" for each in folders if "config.json" in each.names()), None)


def companion_folders(path: Location) -> list[Location]:
    """Meta's download of Llama 1 and 2 has one tokenizer for all sizes, in the folder above them."""
    folder = path.parent if path.is_file() else path
    if (config := published_config(folder)) and config.parent != folder:
        return [folder.parent]
    is_shared = (
        VOCABULARIES.isdisjoint(folder.names()) and (folder.parent / "tokenizer_checklist.chk").is_file()
    )
    return [folder.parent] if is_shared else []
