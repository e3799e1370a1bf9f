"""Weights spread over files and listed in an index, as Hugging Face and PaddleNLP store them."""

from collections.abc import Callable, Mapping

from reloom.containers.text import json_bytes, read_json
from reloom.errors import ReloomError, some
from reloom.storage.location import Location
from reloom.tensor.checks import same_bits
from reloom.tensor.lazy import Tensor
from reloom.tensor.output import OutputFile, Part

DEFAULT_SHARD_BYTES = 5_000_000_000
INDEX = ".index.json"


def read_shards(
    index: Location,
    read: Callable[[Location], Mapping[str, Tensor]],
    lacking: dict[str, Location] | None = None,
    unlisted: dict[str, Location] | None = None,
) -> dict[str, Tensor]:
    """Gives the tensors of all shards, which must be exactly those that the index lists.

    A caller that can tell whether a tensor is needed gives `lacking`, which gains those that no shard has, and
    `unlisted`. transformers reads every shard whole, in the order of their names, so a later copy wins.
    """
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ReloomError(f"{index} has no weight_map from tensor names to file names.")
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(weight_map.values())):
        found = read(file := index.parent / shard)
        strays = sorted(name for name in found if weight_map.get(name) != shard)
        if lacking is not None and unlisted is not None:
            unlisted |= {name: file for name in strays if name not in weight_map}
            strays = [
                name for name in strays if name in tensors and not same_bits(tensors[name], found[name])
            ]
            strays = [name for name in strays if weight_map.get(name, "") < shard]
        if strays:
            raise unlisted_refusal(index, dict.fromkeys(strays, file))
        tensors |= found
    absent = {name: index.parent / weight_map[name] for name in sorted(weight_map.keys() - tensors.keys())}
    if lacking is not None:
        lacking |= absent
    elif absent:
        raise lack_refusal(index, absent)
    return tensors


def unlisted_refusal(index: Location, strays: Mapping[str, Location]) -> ReloomError:
    file = next(iter(strays.values()))
    names = [name for name in strays if strays[name] == file]
    return ReloomError(f"{file} holds {some(names)}, which {index.name} does not place in it.")


def lack_refusal(index: Location, lacking: Mapping[str, Location], advice: str = "") -> ReloomError:
    file = next(iter(lacking.values()))
    names = [name for name in lacking if lacking[name] == file]
    return ReloomError(f"{file} lacks {some(names)}, which {index.name} places in it.{advice}")


def into_shards(tensors: Mapping[str, Tensor], max_bytes: int) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = [{}]
    filled = 0
    for key, tensor in tensors.items():
        if filled and filled + tensor.nbytes > max_bytes:
            shards.append({})
            filled = 0
        shards[-1][key] = tensor
        filled += tensor.nbytes
    return shards


def shard_files(
    name: str,
    tensors: Mapping[str, Tensor],
    max_bytes: int | None,
    parts: Callable[[Mapping[str, Tensor]], list[Part]],
) -> list[OutputFile]:
    """Gives one file called `name` if all fits in it; else numbered shards and their index."""
    shards = into_shards(tensors, max_bytes or DEFAULT_SHARD_BYTES)
    if len(shards) == 1:
        return [OutputFile(name, parts(tensors))]
    stem, _, extension = name.rpartition(".")
    named = {f"{stem}-{n:05d}-of-{len(shards):05d}.{extension}": shard for n, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {key: file for file, shard in named.items() for key in shard},
    }
    files = [OutputFile(file, parts(shard)) for file, shard in named.items()]
    return [*files, OutputFile(name + INDEX, [json_bytes(index)], makes_loadable=True)]


def shard_globs(name: str) -> tuple[str, ...]:
    stem, _, extension = name.rpartition(".")
    return name, name + INDEX, f"{stem}-{'[0-9]' * 5}-of-{'[0-9]' * 5}.{extension}"
