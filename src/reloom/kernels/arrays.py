"""Between reloom's lazy tensors and torch's."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from reloom.errors import ReloomError
from reloom.storage.local import keeping_files_open
from reloom.tensor.dtypes import BY_NAME
from reloom.tensor.lazy import Tensor, Zeros
from reloom.tensor.stored import strided


def to_torch(tensor: Tensor) -> torch.Tensor:
    """The values, read straight into a new contiguous CPU tensor of the same dtype."""
    result = torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype.name), device="cpu")
    if tensor.size:
        # By way of bytes, since `Tensor.numpy` knows neither bfloat16 nor the 8-bit floats.
        memory = result.view(-1).view(torch.uint8).numpy()
        with keeping_files_open():
            tensor.fill(memory.view(tensor.dtype).reshape(tensor.shape))
    return result


def from_torch(tensor: torch.Tensor) -> Tensor:
    """A view of a tensor with any strides, on any device. Nothing is copied, so later edits show through."""
    dtype = BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None or tensor.layout is not torch.strided or tensor.is_meta:
        raise ReloomError(
            f"A tensor of {tensor.dtype} and {tensor.layout} on {tensor.device} has no values that reloom can read."
        )
    shape, strides = tuple(tensor.shape), tensor.stride()
    if not tensor.numel():
        return Zeros(shape, dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = tensor.detach().as_strided((span,), (1,)).resolve_conj().resolve_neg().view(torch.uint8)
    return strided(_Memory(memory), 0, len(memory), shape, strides, dtype)


@dataclass(frozen=True, eq=False)
class _Memory:
    content: torch.Tensor  # flat bytes

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        for offset, buffer in ranges:
            torch.frombuffer(buffer, dtype=torch.uint8).copy_(self.content[offset : offset + len(buffer)])
