"""Copies lazy tensors into a live module's."""

from dataclasses import dataclass

import torch

from reloom.errors import ReloomError, some
from reloom.kernels.arrays import to_torch
from reloom.tensor.computed import cast
from reloom.tensor.dtypes import FLOATS, parse_float_dtype
from reloom.tensor.lazy import Tensor

_STEP_BYTES = 64 << 20


@dataclass(frozen=True)
class Filling:
    filled: list[str]  # of the module's state dict
    left: list[str]  # of the module's state dict, as they were
    unused: list[str]  # of the checkpoint's weights

    def __repr__(self) -> str:
        return f"<Filled {len(self.filled)}; left {some(self.left) or 'none'}; unused {some(self.unused) or 'none'}>"


def fitted(name: str, tensor: Tensor, target: torch.Tensor) -> Tensor:
    if tensor.shape != tuple(target.shape):
        raise ReloomError(
            f"{name} has the shape {list(target.shape)} in the module, but {list(tensor.shape)} in the checkpoint. "
            "To leave a head as it is, name its tensors with drop=."
        )
    if str(target.dtype) == f"torch.{tensor.dtype.name}":
        return tensor
    if tensor.dtype.kind == "i" and target.dtype in (torch.int32, torch.int64):  # a table of experts' numbers
        limits = torch.iinfo(target.dtype)
        if all(
            limits.min <= int(block.min()) and int(block.max()) <= limits.max for block in tensor.blocks()
        ):
            return tensor
    if tensor.dtype not in FLOATS or not target.is_floating_point() or target.dtype.itemsize < 2:
        raise ReloomError(
            f"{name} is {target.dtype} in the module, but {tensor.dtype.name} in the checkpoint."
        )
    return cast(tensor, parse_float_dtype(target.dtype), name)


@torch.no_grad()
def copy_into(tensor: Tensor, target: torch.Tensor) -> None:
    if tensor.nbytes <= _STEP_BYTES:
        target.copy_(to_torch(tensor))
        return
    rows = tensor.shape[0]
    step = max(1, rows * _STEP_BYTES // tensor.nbytes)
    for start in range(0, rows, step):
        target[start : start + step].copy_(to_torch(tensor.narrow(0, start, min(rows, start + step))))
