"""`reloom.load_into`: fills a live module, in its own naming, from a checkpoint of any layout."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from reloom.compare.source_checks import Integrity
from reloom.errors import ReloomError, some
from reloom.families.live_names import unwrapped
from reloom.live.copying import Filling, copy_into, fitted
from reloom.live.megatron.chunks import MegatronPart, is_megatron
from reloom.live.megatron.filling import fill
from reloom.live.settling import settled
from reloom.model.model import Model
from reloom.model.remarks import accepted_names
from reloom.model.source import PathLike
from reloom.opening.checkpoints import Opening
from reloom.tensor.checks import same_bits
from reloom.tensor.lazy import Tensor


def load_into(
    module: nn.Module | Sequence[nn.Module],
    path: PathLike,
    *,
    from_: str | None = None,
    config: PathLike | None = None,
    base: PathLike | None = None,
    set: Mapping[str, Any] | None = None,
    drop: Iterable[str] = (),
    accept: Iterable[str] = (),
) -> Filling:
    """Copies a checkpoint's weights into a DeepSpeed BERT or a transformers model, or a module that holds one.

    Each tensor keeps its device and dtype. Only a pooler, heads and buffers may be left; a checkpoint that
    does not fit otherwise is refused, with `ReloomError`, before the module is changed.

    It also fills a Megatron-Core model, or the list of its virtual stages. Every rank must then make the call.
    """
    opening = Opening(from_=from_, config=config, base=base, set=set, drop=drop)
    if is_megatron(module):
        return fill(MegatronPart(module), lambda: settled(opening.model(path), accepted_names(accept)))
    if not isinstance(module, nn.Module):
        raise ReloomError(
            f"A {type(module).__name__} is neither a module nor the stages of a Megatron model."
        )
    _require_whole(module)
    return _fill_module(module, opening.model(path), accepted_names(accept))


def _fill_module(module: nn.Module, model: Model, accept: frozenset[str]) -> Filling:
    from reloom.live.names import for_module  # which needs transformers

    live: dict[str, torch.Tensor] = {
        name: value for name, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)
    }
    shapes = {unwrapped(name): tuple(value.shape) for name, value in live.items()}
    found, base = for_module(module, shapes, model, model.remarks)

    copies: dict[int, tuple[str, Tensor]] = {}  # by the identity of the target, which tied names share
    for name, target in live.items():
        if unwrapped(name) in found:
            tensor = fitted(name, found[unwrapped(name)][0], target)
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
    settled(model, accept)
    integrity = Integrity(model.source)
    integrity.before()
    integrity.after(
        [tensor for _, tensor in copies.values()]
    )  # a read of its own, as a refusal must change nothing

    for name, tensor in copies.values():
        copy_into(tensor, live[name])
    model.source.require_unchanged()
    used = {role for _, roles in found.values() for role in roles}
    origins = (stored for role in model.tensors if role not in used for stored in model.origins[role])
    return Filling(filled, left, list(dict.fromkeys(origins)))


def _require_whole(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "ds_id"):
            raise ReloomError(
                f"ZeRO 3 has partitioned {name}. Fill the module before DeepSpeed takes it over."
            )
        if parameter.is_meta:
            raise ReloomError(f"{name} is on the meta device, with no memory to fill. Use reloom.load.")
