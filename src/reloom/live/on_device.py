"""Computes a lazy tensor with torch, from memory that stays on its device."""

from collections.abc import Callable, Iterator

import torch

from reloom.storage.location import ByteSource
from reloom.tensor.boxes import slices
from reloom.tensor.computed import Computed
from reloom.tensor.dtypes import DType
from reloom.tensor.lazy import Mosaic, Squeezed, Tensor, Transposed, Zeros
from reloom.tensor.stored import Stored
from reloom.tensor.weaving import Picked, Woven


def sources_of(tensor: Tensor) -> Iterator[ByteSource]:
    if isinstance(tensor, Stored):
        yield tensor.source
    for inner in tensor.inputs():
        yield from sources_of(inner)


def computed(
    tensor: Tensor, memory: Callable[[ByteSource], torch.Tensor], device: torch.device
) -> torch.Tensor:
    """`memory` gives a source's flat bytes, of which the result may be a view."""

    def of(inner: Tensor) -> torch.Tensor:
        return computed(inner, memory, device)

    dtype = torch_dtype(tensor.dtype)
    match tensor:
        case Stored():
            return memory(tensor.source)[tensor.offset :].view(dtype).as_strided(tensor.shape, tensor.strides)
        case Mosaic():
            whole = torch.empty(tensor.shape, dtype=dtype, device=device)
            for at, tile in tensor.tiles:
                whole[slices(at, tile.shape)] = of(tile)
            return whole
        case Transposed():
            return of(tensor.matrix).T
        case Squeezed():
            return of(tensor.inner).reshape(tensor.shape)
        case Picked(axis=axis):
            turns = torch.unflatten(of(tensor.source), axis, (-1, tensor.period))
            picked = turns.narrow(axis + 1, tensor.first, tensor.run).flatten(axis, axis + 1)
            return picked.narrow(axis, tensor.skip, tensor.shape[axis])
        case Woven():
            runs = [
                torch.unflatten(of(part), 0, (-1, run))
                for part, run in zip(tensor.parts, tensor.runs_of, strict=True)
            ]
            return torch.cat(runs, 1).flatten(0, 1).narrow(0, tensor.skip, tensor.shape[0])
        case Computed():
            values = of(tensor.source)
            is_cast = (tensor.scale, tensor.shift) == (1.0, 0.0)
            return (values if is_cast else values.float() * tensor.scale + tensor.shift).to(dtype)
        case Zeros():
            return torch.zeros(tensor.shape, dtype=dtype, device=device)
    raise TypeError(f"cannot compute a {type(tensor).__name__} on a device")


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found
