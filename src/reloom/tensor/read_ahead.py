"""Which stored bytes tensors will read. This only guides requests: a tensor that it misjudges is read as well."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import fields, is_dataclass

from reloom.storage.coalescing import GAP_WORTH_A_REQUEST, Extent, expecting
from reloom.storage.location import Location
from reloom.storage.shared_reads import Need
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import Stored


def reading(things: Callable[[], Iterable[object]]) -> AbstractContextManager[None]:
    """Within this block, this thread reads all of these tensors, or of the tensors in these checks."""
    return expecting(lambda: [extent for thing in things() for extent in extents(thing)])


def extents(thing: object) -> Iterator[Extent]:
    if isinstance(thing, Stored):
        span, rows = thing.span, thing.shape[0] if thing.shape else 1
        if isinstance(file := thing.source, Location) and span - thing.nbytes <= rows * GAP_WORTH_A_REQUEST:
            yield (file.files, file.path), thing.offset, thing.offset + span
    else:
        for part in tensors_in(thing):
            yield from extents(part)


def needs(tensor: Tensor) -> Iterator[Need]:
    if not isinstance(tensor, Stored):
        for part in tensor.inputs():
            yield from needs(part)
    elif isinstance(file := tensor.source, Location) and not file.is_local:
        yield Need((file.files, file.path), tensor.offset, tensor.offset + tensor.span, tensor.nbytes)


def tensors_in(thing: object) -> list[Tensor]:
    if isinstance(thing, Tensor):
        return thing.inputs()
    values = [getattr(thing, field.name) for field in fields(thing)] if is_dataclass(thing) else []
    return [value for value in values if isinstance(value, Tensor)]
