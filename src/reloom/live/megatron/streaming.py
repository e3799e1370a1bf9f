"""Streams a live Megatron model's weights under Hugging Face's names.

The ranks' parameters are read as a checkpoint's would be, into lazy tensors over placeholders. That is the plan.
Each step then sends one bucket's parameters at a time, and computes the bucket's tensors from them on the device.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import distributed

from reloom.errors import ReloomError
from reloom.families.settings import Settings
from reloom.layouts.megatron.gathering import Rank, gather
from reloom.layouts.megatron.reading import model_from
from reloom.live.megatron.chunks import Part, from_every_rank, on_all_ranks
from reloom.live.on_device import computed, sources_of
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.tensor.dtypes import BY_NAME
from reloom.tensor.lazy import Tensor
from reloom.tensor.stored import stored

_ALIGNMENT = 16  # so that any dtype can be viewed in a bucket's bytes


@dataclass(frozen=True)
class Held:
    """A placeholder for one parameter."""

    owner: int  # the lowest rank that has it
    key: tuple[Rank, str]
    nbytes: int

    def read_ranges(self, ranges: Iterable[tuple[int, memoryview]]) -> None:
        raise ReloomError(
            f"Only the values of {self.key[1]} could tell what the live model is. Check `config=`."
        )


@dataclass
class Bucket:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    offsets: dict[Held, int] = field(default_factory=dict)  # within its owner's message
    sizes: dict[int, int] = field(default_factory=dict)  # of each owner's message

    def add(self, held: Held) -> None:
        self.offsets[held] = offset = self.sizes.get(held.owner, 0)
        self.sizes[held.owner] = offset + held.nbytes + -held.nbytes % _ALIGNMENT


def planned(
    part: Part, settings: Callable[[], Settings], named: Callable[[Model], Mapping[str, Tensor]], size: int
) -> tuple[list[Bucket], list[str]]:
    """With the warnings. `named` gives a model's tensors as they are to be streamed."""
    with on_all_ranks():
        own = {
            key: (tuple(t.shape), str(t.dtype).removeprefix("torch."), t.nbytes)
            for key, t in part.parameters().items()
        }
    states: dict[Rank, dict[str, Tensor]] = {}
    for owner, parameters in enumerate(from_every_rank(own)):
        for key, (shape, dtype, nbytes) in parameters.items():
            states.setdefault(key[0], {}).setdefault(
                key[1], stored(Held(owner, key, nbytes), 0, shape, BY_NAME[dtype])
            )
    with on_all_ranks():
        args, given, ledger = part.args(), settings(), Ledger()
        if (
            args["position_embedding_type"] != "learned_absolute"
        ):  # it is then only the length that the run trains on
            args["max_position_embeddings"] = (
                given.stated("max_position_embeddings") or args["max_position_embeddings"]
            )
        ledger.add(gather(states, part.ranks, args.get("num_experts") or 0).tensors)
        model = model_from(args, given, ledger, part.ranks)
        ledger.close()
        return _in_buckets(named(model), size), ledger.warnings


def _in_buckets(tensors: Mapping[str, Tensor], size: int) -> list[Bucket]:
    buckets = [Bucket()]
    for name, tensor in tensors.items():
        needed = [cast(Held, held) for held in dict.fromkeys(sources_of(tensor))]
        more = sum(held.nbytes for held in needed if held not in buckets[-1].offsets)
        if more and buckets[-1].tensors and sum(buckets[-1].sizes.values()) + more > size:
            buckets.append(Bucket())
        for held in needed:
            if held not in buckets[-1].offsets:
                buckets[-1].add(held)
        buckets[-1].tensors[name] = tensor
    return buckets


def streamed(part: Part, buckets: list[Bucket], receiver: int | None) -> Iterator[tuple[str, torch.Tensor]]:
    with on_all_ranks():
        parameters = part.parameters()
    device = next(iter(parameters.values())).device
    for bucket in buckets:
        messages = _exchanged(bucket, parameters, receiver, device)

        def memory(
            held: Any, bucket: Bucket = bucket, messages: dict[int, torch.Tensor] = messages
        ) -> torch.Tensor:
            return messages[held.owner].narrow(0, bucket.offsets[held], held.nbytes)

        if receiver in (None, distributed.get_rank()):
            yield from (
                (name, computed(t, memory, device).contiguous()) for name, t in bucket.tensors.items()
            )
        messages.clear()  # before the next bucket's are made


def _exchanged(
    bucket: Bucket,
    parameters: Mapping[tuple[Rank, str], torch.Tensor],
    receiver: int | None,
    device: torch.device,
) -> dict[int, torch.Tensor]:
    """Each owner's message, on the ranks that receive it."""
    me, waiting = distributed.get_rank(), []
    messages = {
        owner: torch.empty(size, dtype=torch.uint8, device=device)
        for owner, size in sorted(bucket.sizes.items())
        if receiver in (None, me) or owner == me
    }
    for held, offset in bucket.offsets.items():
        if held.owner == me:
            messages[me][offset : offset + held.nbytes] = parameters[held.key].reshape(-1).view(torch.uint8)
    for owner, message in messages.items():
        if receiver is None:
            waiting.append(distributed.broadcast(message, owner, async_op=True))
        elif owner != receiver:
            waiting.append(
                distributed.isend(message, receiver) if owner == me else distributed.irecv(message, owner)
            )
    for work in waiting:
        work.wait()
    return messages
