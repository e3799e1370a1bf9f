"""A model in memory, read as a checkpoint would be: into lazy tensors, here over placeholders for parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import distributed, nn

from reloom.errors import ReloomError, ValuesInMotion
from reloom.families.request import Request
from reloom.layouts.base import Adapter
from reloom.live.world import World
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.tensor.boxes import Shape
from reloom.tensor.dtypes import BY_NAME
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import Stored, stored


@dataclass(frozen=True)
class Held:
    """A placeholder for one parameter, or for one rank's part of it."""

    key: Hashable
    name: str
    owner: int  # the rank that sends it
    nbytes: int
    group: str  # the kind of process group within which it is sent

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        if (read := READER.get()) is None:
            raise ValuesInMotion(
                f"Only the values of {self.name} could tell what the live model is, and they change from step to step. "
                "Check config=. If the LM head is no longer the embedding, give set={'tie_word_embeddings': False}."
            )
        read(self, ranges)


Reader = Callable[[Held, Iterable[tuple[int, memoryview]]], None]
READER: ContextVar[Reader | None] = ContextVar("READER", default=None)  # what gives a placeholder's bytes


class Parameter(NamedTuple):
    name: str
    values: torch.Tensor  # this rank's
    group: str = ""


class Holdings(NamedTuple):
    """What the other ranks must know of this one. Ranks that have the same key have the same values."""

    parameters: dict[Hashable, tuple[str, Shape, str, str]]  # the name, shape, dtype and group
    notes: Any


class Live(ABC):
    """This rank's part of a model."""

    module: nn.Module  # for as long as it lives, its plans are kept
    world: World

    @abstractmethod
    def parameters(self) -> tuple[dict[Hashable, Parameter], Any]:
        """Also gives the notes that `model` needs beside their shapes."""

    @abstractmethod
    def model(
        self, tensors: Mapping[Any, Tensor], notes: Sequence[Any], request: Request, ledger: Ledger
    ) -> Model | Adapter:
        """Reads it from every rank's parameters and notes."""

    def settle(self) -> None:  # noqa: B027
        """Finishes whatever the framework has put off doing to the parameters. All ranks call it together."""

    def groups(self) -> Mapping[str, distributed.ProcessGroup]:
        """Gives, by kind, this rank's groups that hold every parameter of that kind. Any other kind is the world's."""
        return {}

    def members(self) -> dict[str, list[int]]:
        return {kind: distributed.get_process_group_ranks(group) for kind, group in self.groups().items()}


def taken_stock(live: Live) -> tuple[dict[Hashable, torch.Tensor], Holdings]:
    """Every rank must make the call."""
    live.settle()
    with live.world.agreeing():
        parameters, notes = live.parameters()
    described = {
        key: (name, tuple(values.shape), str(values.dtype).removeprefix("torch."), group)
        for key, (name, values, group) in parameters.items()
    }
    return {key: parameter.values for key, parameter in parameters.items()}, Holdings(described, notes)


def plain(name: str, value: torch.Tensor) -> torch.Tensor:
    values = value.data
    if type(values) is not torch.Tensor or values.is_meta:
        raise ReloomError(f"{name} is a {type(values).__name__} on {values.device}, and not plain memory.")
    if values.numel() and not values.untyped_storage().nbytes():
        raise ReloomError(f"The memory of {name} has been freed. Bring the offloaded model back first.")
    return values


def placeholders(holdings: Sequence[Holdings], near: Mapping[str, Sequence[int]]) -> dict[Hashable, Tensor]:
    """Each parameter's owner is its lowest holder, if possible among the ranks that are `near` for its kind."""
    tensors: dict[Hashable, Tensor] = {}
    for only_near in (True, False):
        for owner, holding in enumerate(holdings):
            is_near = {kind: owner in ranks for kind, ranks in near.items()}
            for key, (name, shape, dtype, group) in holding.parameters.items():
                if key not in tensors and (not only_near or is_near.get(group, True)):
                    held = Held(key, name, owner, torch.Size(shape).numel() * BY_NAME[dtype].itemsize, group)
                    tensors[key] = stored(held, 0, shape, BY_NAME[dtype])
    return {key: tensors[key] for holding in holdings for key in holding.parameters}  # in one order for all


def views_in(tensor: Tensor) -> Iterator[tuple[Held, Stored]]:
    if isinstance(tensor, Stored) and isinstance(tensor.source, Held):
        yield tensor.source, tensor
    for inner in tensor.inputs():
        yield from views_in(inner)


def as_bytes(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1).view(torch.uint8)


def sending_device(values: Mapping[Hashable, torch.Tensor], world: World) -> torch.device:
    """It is that of the parameters, unless they are offloaded to a device that the group has no backend for."""
    device = next((each.device for each in values.values()), torch.device("cpu"))
    if world.size > 1:
        kinds = [pair.partition(":")[0] for pair in distributed.get_backend_config().split(",")]
        if device.type not in kinds:
            return torch.device(kinds[0])
    return device
