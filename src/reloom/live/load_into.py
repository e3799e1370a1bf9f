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
from reloom.live.transformers_part import is_sharded, shard_of
from reloom.live.world import World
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
    pick: str | None = None,
    accept: Iterable[str] = (),
) -> Filling:
    """Copies a checkpoint's weights into a DeepSpeed BERT or a transformers model, or a module that holds one.

    Each tensor keeps its device and dtype. Only a pooler, heads and buffers may be left; a checkpoint that
    does not fit otherwise is refused, with `ReloomError`, before the module is changed.

    It also fills a model that FSDP2 has sharded, a Megatron-Core model, or the list of the latter's virtual stages.
    Every rank must then make the call.
    """
    opening = Opening(from_=from_, config=config, base=base, set=set, drop=drop, pick=pick)
    if is_megatron(module):
        return fill(MegatronPart(module), lambda: opening.model(path), accepted_names(accept))
    if not isinstance(module, nn.Module):
        raise ReloomError(
            f"A {type(module).__name__} is neither a module nor the stages of a Megatron model."
        )
    _require_fillable(module)
    # This also has FSDP2 let go of the parameters that a forward pass left gathered.
    live = {
        name: value for name, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)
    }
    world = World.of_the_job() if any(map(is_sharded, live.values())) else World()
    with world.agreeing():
        model = opening.model(path)
        copies, filling = _planned(module, live, model)
        settled(model, accepted_names(accept))
        integrity = Integrity(model.source)
        integrity.before()
        # This is a read of its own, since a refusal must change nothing.
        integrity.after([tensor for tensor, _ in copies])
    with world.agreeing():
        for tensor, target in copies:
            copy_into(tensor, target)
        model.source.require_unchanged()
    return filling


def _planned(
    module: nn.Module, live: Mapping[str, torch.Tensor], model: Model
) -> tuple[list[tuple[Tensor, torch.Tensor]], Filling]:
    """Gives this rank's part of each tensor, with the memory that it goes into."""
    from reloom.live.names import for_module  # which needs transformers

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
    parts = []
    for name, tensor in copies.values():
        starts, own = shard_of(name, live[name]) if is_sharded(live[name]) else (None, live[name])
        parts.append((tensor if starts is None else tensor.window(starts, tuple(own.shape)), own))
    used = {role for _, roles in found.values() for role in roles}
    origins = (stored for role in model.tensors if role not in used for stored in model.origins[role])
    return parts, Filling(filled, left, list(dict.fromkeys(origins)))


def _require_fillable(module: nn.Module) -> None:
    if any(type(inner).__name__ == "FullyShardedDataParallel" for inner in module.modules()):
        raise ReloomError(
            "FSDP1 has flattened the module. Fill it before it is wrapped, or shard it with fully_shard."
        )
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "ds_id"):
            raise ReloomError(
                f"ZeRO 3 has partitioned {name}. Fill the module before DeepSpeed takes it over."
            )
        if parameter.is_meta:
            raise ReloomError(f"{name} is on the meta device, with no memory to fill. Use reloom.load.")
