"""`reloom.load_into`: fills a live module, in its own naming, from a checkpoint of any layout."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from reloom.errors import ReloomError, some
from reloom.families.live_names import unwrapped
from reloom.kernels.arrays import to_torch
from reloom.live.names import for_module
from reloom.model.ledger import Remarks
from reloom.pipeline.integrity import Integrity
from reloom.pipeline.source import PathLike, open_source
from reloom.tensor.checks import same_bits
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


def load_into(
    module: nn.Module,
    path: PathLike,
    *,
    from_: str | None = None,
    config: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
) -> Filling:
    """Copies a checkpoint's weights into a DeepSpeed BERT or a transformers model, or a module that holds one.

    Each tensor keeps its device and dtype. Only a pooler, heads and buffers may be left; a checkpoint that
    does not fit otherwise is refused, with `ReloomError`, before the module is changed.
    """
    live: dict[str, torch.Tensor] = {
        name: value for name, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)
    }
    _require_whole(module)
    source, remarks = open_source(path, from_=from_, config=config, set=set, drop=drop), Remarks()
    shapes = {unwrapped(name): tuple(value.shape) for name, value in live.items()}
    found, base = for_module(module, shapes, source.model, remarks)

    copies: dict[int, tuple[str, Tensor]] = {}  # by the identity of the target, which tied names share
    for name, target in live.items():
        if unwrapped(name) in found:
            tensor = _fitted(name, found[unwrapped(name)][0], target)
            first, earlier = copies.setdefault(id(target), (name, tensor))
            if not same_bits(earlier, tensor):
                raise ReloomError(f"The module ties {name} to {first}, but in the checkpoint they differ.")
    filled = [name for name, target in live.items() if id(target) in copies]
    left = [name for name, target in live.items() if id(target) not in copies]
    in_base = [name for name in left if unwrapped(name).startswith(base) and "pooler" not in name]
    if vital := [name for name in in_base if isinstance(live[name], nn.Parameter)]:
        raise ReloomError(
            f"The checkpoint has nothing for {some(vital)}, so the module would be partly random. "
            "If transformers renames this model's tensors as it loads them, use reloom.load."
        )
    integrity = Integrity(source)
    integrity.before()
    integrity.after(
        [tensor for _, tensor in copies.values()]
    )  # a read of its own, as a refusal must change nothing

    for name, tensor in copies.values():
        _copy(tensor, live[name])
    source.require_unchanged()
    for warning in source.ledger.warnings + remarks.warnings:
        warnings.warn(warning, stacklevel=2)
    used = {role for _, roles in found.values() for role in roles}
    origins = (
        stored for role in source.model.tensors if role not in used for stored in source.model.origins[role]
    )
    return Filling(filled, left, list(dict.fromkeys(origins)))


def _require_whole(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "ds_id"):
            raise ReloomError(
                f"ZeRO 3 has partitioned {name}. Fill the module before DeepSpeed takes it over."
            )
        if parameter.is_meta:
            raise ReloomError(f"{name} is on the meta device, with no memory to fill. Use reloom.load.")


def _fitted(name: str, tensor: Tensor, target: torch.Tensor) -> Tensor:
    if tensor.shape != tuple(target.shape):
        raise ReloomError(
            f"{name} has the shape {list(target.shape)} in the module, but {list(tensor.shape)} in the checkpoint. "
            "To leave a head as it is, name its tensors with drop=."
        )
    if str(target.dtype) == f"torch.{tensor.dtype.name}":
        return tensor
    if tensor.dtype not in FLOATS or not target.is_floating_point() or target.dtype.itemsize < 2:
        raise ReloomError(
            f"{name} is {target.dtype} in the module, but {tensor.dtype.name} in the checkpoint."
        )
    return cast(tensor, parse_float_dtype(target.dtype), name)


@torch.no_grad()
def _copy(tensor: Tensor, target: torch.Tensor) -> None:
    if tensor.nbytes <= _STEP_BYTES:
        target.copy_(to_torch(tensor))
        return
    rows = tensor.shape[0]
    step = max(1, rows * _STEP_BYTES // tensor.nbytes)
    for start in range(0, rows, step):
        target[start : start + step].copy_(to_torch(tensor.narrow(0, start, min(rows, start + step))))
