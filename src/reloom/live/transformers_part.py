"""One rank's part of a live transformers model: all of it, or the shards that FSDP2 and tensor parallelism gave it."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import nn

from reloom.errors import ReloomError
from reloom.families.hf_names import read_hf_names
from reloom.families.request import Request
from reloom.layouts.base import Adapter
from reloom.live.peft_layers import Tuning, read_tuned, tuning_of
from reloom.live.placeholders import Live, Parameter, plain
from reloom.live.world import World
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.tensor.boxes import Shape, tile_exactly
from reloom.tensor.lazy import Tensor, Tile, mosaic


class Notes(NamedTuple):
    # Each name has the first name of the same parameter, and its shape.
    wholes: dict[str, tuple[str, Shape]]
    tuning: Tuning | None


def transformers_model_in(module: nn.Module) -> Any:
    """Gives the model behind any wrappers of data parallelism, torch.compile and peft; None if there is none."""
    if "transformers" not in sys.modules:
        return None
    base = import_module("transformers").PreTrainedModel
    return next((inner for inner in module.modules() if isinstance(inner, base)), None)


class TransformersPart(Live):
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        is_shared = isinstance(module, nn.parallel.DistributedDataParallel) or any(
            hasattr(inner, "unshard") or any(map(is_sharded, inner.parameters(recurse=False)))
            for inner in module.modules()
        )
        self.world = World.of_the_job() if is_shared else World()

    def parameters(self) -> tuple[dict[Hashable, Parameter], Notes]:
        self._require_readable()
        found: dict[Hashable, Parameter] = {}
        wholes, first_names = {}, dict[int, str]()
        for name, value in self.module.state_dict(keep_vars=True).items():
            if torch.is_tensor(value):
                wholes[name] = first_names.setdefault(id(value), name), tuple(value.shape)
                if wholes[name][0] == name:
                    starts, local = shard_of(name, value)
                    found[name, starts, tuple(local.shape)] = Parameter(name, local)
        return found, Notes(wholes, tuning_of(self.module))

    def _require_readable(self) -> None:
        if any(hasattr(parameter, "ds_id") for parameter in self.module.parameters()):
            raise ReloomError(
                "ZeRO 3 has partitioned the live model. Save it, and convert or stream the save."
            )
        if any(type(inner).__name__ == "FullyShardedDataParallel" for inner in self.module.modules()):
            raise ReloomError(
                "FSDP1 has flattened the live model. Shard it with fully_shard, or convert or stream a save of it."
            )

    def model(
        self, tensors: Mapping[Any, Tensor], notes: Sequence[Notes], request: Request, ledger: Ledger
    ) -> Model | Adapter:
        tiles: dict[str, list[Tile]] = {}
        for (name, starts, _), tensor in tensors.items():
            tiles.setdefault(name, []).append((starts, tensor))
        wholes = {name: whole for each in notes for name, whole in each.wholes.items()}
        ledger.add({name: _joined(first, shape, tiles[first]) for name, (first, shape) in wholes.items()})
        inner = transformers_model_in(self.module)
        recorded = inner.config.to_dict() | {"architectures": [_class_name(inner)]}
        config, tuning = request.resolve(recorded, ledger.remarks), notes[0].tuning
        return read_tuned(tuning, config, ledger) if tuning else read_hf_names(ledger, config)


def _class_name(model: nn.Module) -> str:
    """FSDP2 puts a subclass of its own in the model's place."""
    return type(model).__name__.removeprefix("FSDP")


def is_sharded(value: torch.Tensor) -> bool:
    return hasattr(value, "placements")


def shard_of(name: str, value: Any) -> tuple[Shape, torch.Tensor]:
    """Gives where this rank's values start in the whole."""
    if not is_sharded(value):
        return (0,) * value.dim(), plain(name, value)
    local = plain(name, value.to_local())
    chunks = value.__create_chunk_list__()  # the protocol by which distributed checkpoints ask
    if any(placement.is_partial() for placement in value.placements) or [c.sizes for c in chunks] != [
        local.shape
    ]:
        raise ReloomError(
            f"{name} has the placements {value.placements}, which do not give each rank one block."
        )
    return tuple(chunks[0].offsets), local


def _joined(name: str, shape: Shape, tiles: list[Tile]) -> Tensor:
    if not tile_exactly(shape, [(starts, tile.shape) for starts, tile in tiles if tile.size]):
        raise ReloomError(f"The ranks' shards of {name} do not make up its shape, {list(shape)}.")
    return mosaic(shape, tiles[0][1].dtype, tiles)
