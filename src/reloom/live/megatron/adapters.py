"""Megatron-Bridge's LoRA in a live model. Each shard of a weight is merged as its own rank computes with it."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from torch import nn

from reloom.errors import ReloomError
from reloom.layouts.megatron.placement.gathering import Rank, States
from reloom.model.ledger import Ledger
from reloom.tensor.lazy import Tensor, Zeros, concat
from reloom.tensor.low_rank import Merged

Scales: TypeAlias = dict[tuple[Rank, str], float]  # by the adapted module; zero if its adapter is turned off

ADAPTER = ".adapter."
_WRAPPERS = ("LoRALinear", "LoRATopKRouter")
_ADAPTERS = ("ParallelLinearAdapter", "GroupedExpertLinearAdapter", "LinearAdapter")


def adapters_in(chunk: nn.Module) -> Iterator[tuple[str, float]]:
    """Gives the name of each adapted module, and what its update is multiplied by."""
    module: Any
    for name, module in chunk.named_modules():
        if hasattr(module, "to_wrap"):
            adapter = getattr(module, "adapter", module)
            is_lora = any(kind.__name__ in _WRAPPERS for kind in type(module).__mro__)
            is_linear = isinstance(getattr(adapter, "activation", nn.Identity()), nn.Identity)
            if not (is_lora and is_linear and type(adapter).__name__ in _ADAPTERS):
                raise ReloomError(
                    f"{name} is a {type(module).__name__} with a {type(adapter).__name__}. "
                    "In a live Megatron model, reloom merges Megatron-Bridge's plain LoRA only."
                )
            if any("post_layernorm" in inner for inner, _ in module.to_wrap.named_parameters()):
                raise ReloomError(
                    f"Bridge adds the adapter of {name} after a norm, so no merged weight computes it."
                )
            scale = adapter.alpha / adapter.dim if getattr(module, "_adapter_enabled", True) else 0.0
            if name.endswith("shared_experts.linear_fc2") and adapter.config.moe_shared_expert_overlap:
                scale *= adapter.config.tensor_model_parallel_size  # each rank adds the whole update
            yield name, scale


def merged(states: States, scales: Scales, ledger: Ledger) -> States:
    result = {rank: dict(state) for rank, state in states.items()}
    for (rank, module), scale in scales.items():
        down, up = (f"{module}{ADAPTER}{factor}.weight" for factor in ("linear_in", "linear_out"))
        del result[rank][down], result[rank][up]
        for name, expert in _weights_of(module, states[rank]) if scale else ():
            base, downs, ups = states[rank][name], *(_shards(states, rank, f, expert) for f in (down, up))
            left, times = _left(name, base, ups, rank.tp)
            right = (
                downs[rank.tp] if downs[rank.tp].shape[0] == left.shape[1] else concat(list(downs.values()))
            )
            if (left.shape, right.shape[1]) != ((base.shape[0], right.shape[0]), base.shape[1]):
                raise ReloomError(
                    f"The adapter of {name}, {list(left.shape)} by {list(right.shape)}, "
                    f"does not fit its shard, {list(base.shape)}."
                )
            result[rank][name] = Merged(base.shape, base.dtype, base, left, right, scale * times, name)
    if any(scales.values()):
        ledger.remarks.change("the live model's LoRA merged")
    return result


def _left(name: str, base: Tensor, ups: Mapping[int, Tensor], tp: int) -> tuple[Tensor, int]:
    """Gives the second factor for this shard, and how many times the update is added."""
    if ups[tp].shape[0] == base.shape[0]:
        return ups[tp], 1
    if ".experts." not in name:
        return concat(list(ups.values())), 1
    # An expert's ranks do not sum between the factors. Each gives its own rows, which all of them then add.
    return concat([up if other == tp else Zeros(up.shape, up.dtype) for other, up in ups.items()]), len(ups)


def _weights_of(module: str, state: Mapping[str, Tensor]) -> Iterator[tuple[str, int]]:
    """Grouped experts have one each, with its number."""
    if f"{module}.weight" in state:
        yield f"{module}.weight", 0
        return
    if f"{module}.weight0" not in state:
        raise ReloomError(f"{module} has an adapter but no weight of its own, as it is tied to another.")
    expert = 0
    while f"{module}.weight{expert}" in state:
        yield f"{module}.weight{expert}", expert
        expert += 1


def _shards(states: States, rank: Rank, name: str, expert: int) -> dict[int, Tensor]:
    """Gives a factor's shards by tensor-parallel rank. Grouped experts share one, or have a stack."""
    shards: dict[int, Tensor] = {}
    while factor := states.get(rank._replace(tp=len(shards)), {}).get(name):
        is_stack = len(factor.shape) == 3
        shards[len(shards)] = (
            factor.narrow(0, expert, expert + 1).reshape(factor.shape[1:]) if is_stack else factor
        )
    return shards
