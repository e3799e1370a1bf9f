"""Sends a live model's parameters a bucket at a time, with torch.distributed's collectives."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import distributed

from reloom.live.placeholders import Held, Live, as_bytes, sending_device, views_in
from reloom.tensor.lazy import Tensor

_ALIGNMENT = 16  # so that any dtype can be viewed in a bucket's bytes


@dataclass
class Bucket:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    parameters: dict[Held, None] = field(default_factory=dict)
    size: int = 0

    def messages(self) -> dict[tuple[str, int], list[Held]]:
        """Gives one for each kind of group and each owner, in an order that all ranks share."""
        messages: dict[tuple[str, int], list[Held]] = {}
        for held in self.parameters:
            messages.setdefault((held.group, held.owner), []).append(held)
        return dict(sorted(messages.items()))


def in_buckets(tensors: Mapping[str, Tensor], size: int) -> list[Bucket]:
    buckets = [Bucket()]
    for name, tensor in tensors.items():
        needed = dict.fromkeys(held for held, _ in views_in(tensor))
        more = sum(_room(held) for held in needed if held not in buckets[-1].parameters)
        if more and buckets[-1].tensors and buckets[-1].size + more > size:
            buckets.append(Bucket())
            more = sum(map(_room, needed))
        buckets[-1].parameters |= needed
        buckets[-1].size += more
        buckets[-1].tensors[name] = tensor
    return buckets


def _room(held: Held) -> int:
    return held.nbytes + -held.nbytes % _ALIGNMENT


class Exchange:
    """One step's sending, to every rank or to the `receiver`. All buckets pass through the same memory."""

    def __init__(
        self,
        live: Live,
        values: Mapping[Hashable, torch.Tensor],
        buckets: Sequence[Bucket],
        receiver: int | None,
    ) -> None:
        self._values, self._receiver, self._me = values, receiver, live.world.rank
        self._groups, self._members, self._size = live.groups(), live.members(), live.world.size
        self.device = sending_device(values, live.world)
        room = max(
            sum(_room(held) for held in bucket.parameters if self._is_sent(held)) for bucket in buckets
        )
        self._memory = torch.empty(room, dtype=torch.uint8, device=self.device)

    def _is_sent(self, held: Held) -> bool:
        """Tells whether it goes from this rank or to it."""
        if self._receiver is None:
            return len(self._members.get(held.group, range(self._size))) > 1
        return held.owner != self._receiver and self._me in (held.owner, self._receiver)

    def run(self, bucket: Bucket) -> Callable[[Held], torch.Tensor]:
        """The result gives each of the bucket's parameters as bytes, until the next is run."""
        places: dict[Held, torch.Tensor] = {}
        waiting, offset = [], 0
        for (kind, owner), parameters in bucket.messages().items():
            if self._is_sent(parameters[0]):
                start = offset
                for held in parameters:
                    places[held] = self._memory[offset : offset + held.nbytes]
                    offset += _room(held)
                    if owner == self._me:
                        places[held].copy_(as_bytes(self._values[held.key]))
                waiting.append(self._send(self._memory[start:offset], kind, owner))
        for work in filter(None, waiting):
            work.wait()
        return partial(self._bytes_of, places)

    def _send(self, message: torch.Tensor, kind: str, owner: int) -> distributed.Work | None:
        if self._receiver is None:
            work: distributed.Work = distributed.broadcast(
                message, owner, self._groups.get(kind), async_op=True
            )
            return work
        return (
            distributed.isend(message, self._receiver)
            if owner == self._me
            else distributed.irecv(message, owner)
        )

    def _bytes_of(self, places: Mapping[Held, torch.Tensor], held: Held) -> torch.Tensor:
        return places[held] if held in places else as_bytes(self._values[held.key]).to(self.device)
