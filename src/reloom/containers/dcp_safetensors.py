"""What torch's HuggingFaceStorageWriter saves: a safetensors file from each rank, which says where its parts lie."""

import re

from reloom.containers.safetensors import read_safetensors
from reloom.containers.text import parse_json
from reloom.errors import ReloomError
from reloom.storage.location import Location
from reloom.tensor.boxes import tile_exactly
from reloom.tensor.lazy import Tensor, Tile, mosaic
from reloom.tensor.stored import checked_shape

SHARD = re.compile(r"shard-([0-9]{1,9})-model-[0-9]+-of-[0-9]+\.safetensors")


def read_sharded_safetensors(folder: Location) -> dict[str, Tensor]:
    """No file records a whole tensor's shape, so the loss of the last rank shows only against the config."""
    parts: dict[str, list[Tile]] = {}
    for file in (folder / name for name in folder.names() if SHARD.fullmatch(name)):
        saved = read_safetensors(file)
        places = parse_json(
            str(saved.metadata.get("DCP_SHARDING_INFO", "{}")).encode(), f"The header of {file}"
        )
        for key, tensor in saved.tensors.items():
            place = places.get(key)
            starts = checked_shape(place.get("saved_offsets") if isinstance(place, dict) else None, file)
            if len(starts) != len(tensor.shape):
                raise ReloomError(f"{file} is damaged: the place of {key} is malformed.", code="damaged")
            parts.setdefault(key, []).append((starts, tensor))
    return {key: _joined(key, tiles, folder) for key, tiles in parts.items()}


def _joined(key: str, tiles: list[Tile], folder: Location) -> Tensor:
    tiles = [(starts, tile) for starts, tile in tiles if tile.size] or tiles[:1]
    ends = [tuple(map(int.__add__, starts, tile.shape)) for starts, tile in tiles]
    shape, dtype = tuple(map(max, zip(*ends, strict=False))), tiles[0][1].dtype
    alike = all((len(tile.shape), tile.dtype) == (len(shape), dtype) for _, tile in tiles)
    if not alike or not tile_exactly(shape, [(starts, tile.shape) for starts, tile in tiles]):
        raise ReloomError(
            f"{folder}: the parts of {key} overlap or leave a gap. A rank's file may be missing."
        )
    return mosaic(shape, dtype, tiles)
