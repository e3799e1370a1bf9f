"""Computes a lazy tensor with torch, from memory that stays on its device."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from reloom.errors import ReloomError
from reloom.kernels.arrays import to_torch
from reloom.live.placeholders import Held, views_in
from reloom.tensor.boxes import slices
from reloom.tensor.computed import Computed
from reloom.tensor.dtypes import DType
from reloom.tensor.lazy import Mosaic, Squeezed, Tensor, Transposed
from reloom.tensor.low_rank import Merged, Sum
from reloom.tensor.stored import Stored
from reloom.tensor.weaving import Picked, Woven


@dataclass(frozen=True)
class OnDevice:
    device: torch.device
    bytes_of: Callable[[Held], torch.Tensor]

    def copy(self, tensor: Tensor) -> torch.Tensor:
        whole = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device=self.device)
        self._fill(whole, tensor)
        return whole

    def _fill(self, out: torch.Tensor, tensor: Tensor) -> None:
        if isinstance(tensor, Mosaic):
            for at, tile in tensor.tiles:
                self._fill(out[slices(at, tile.shape)], tile)
        else:
            out.copy_(self._values(tensor))

    def _values(self, tensor: Tensor) -> torch.Tensor:
        """It may be a view of a parameter."""
        of = self._values
        match tensor:
            case Stored(source=Held() as held):
                flat = self.bytes_of(held)[tensor.offset :].view(torch_dtype(tensor.dtype))
                return flat.as_strided(tensor.shape, tensor.strides)
            case Mosaic():
                return self.copy(tensor)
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
                return _rounded(values if is_cast else values.float() * tensor.scale + tensor.shift, tensor)
            case Merged():
                return _rounded(self._merged(tensor), tensor)
            case Sum():
                return _rounded(of(tensor.base).float() + tensor.scale * of(tensor.term).float(), tensor)
        if any(views_in(tensor)):
            raise ReloomError(
                f"reloom cannot compute a {type(tensor).__name__} from a live model's parameters."
            )
        return to_torch(tensor).to(self.device)

    def _merged(self, tensor: Merged) -> torch.Tensor:
        window = slices(tensor.starts, tensor.shape)
        left, right = self._values(tensor.left).float() * tensor.scale, self._values(tensor.right).float()
        with torch.autocast(self.device.type, enabled=False):
            if tensor.magnitudes is None:
                base = self._values(tensor.base.window(tensor.starts, tensor.shape))
                return (left[window[0]] @ right[:, window[1]]).add_(base)
            sums, axis = (left @ right).add_(self._values(tensor.base)), int(not tensor.by_column)
        gains = self._values(tensor.magnitudes).float() / torch.linalg.vector_norm(sums, dim=axis)
        return sums.mul_(gains.unsqueeze(axis))[window]


def _rounded(values: torch.Tensor, tensor: Computed | Merged | Sum) -> torch.Tensor:
    result = values.to(torch_dtype(tensor.dtype))
    # Only float16 is checked: each check waits for the device, and bfloat16 has the range of float32.
    if result.dtype == torch.float16 != values.dtype and (lost := result.isinf() & values.isfinite()).any():
        raise ReloomError(
            f"{tensor.name} holds {float(values[lost][0]):g}, which is beyond the range of float16."
        )
    return result


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found
