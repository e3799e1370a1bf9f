"""Runs a chain of layers with torch's ops, on tokens that are packed once. This is the path for a GPU too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reloom.fusion import packing
from reloom.fusion.layer_call import Call
from reloom.fusion.masks import Sight

# On a CPU, a larger batch runs in parts, whose activations stay in the cache and in the allocator.
TOKENS_PER_THREAD = 512


def run_torch(calls: Sequence[Call], skip_padding: bool) -> Tensor:
    hidden = calls[0].hidden
    batch, length = hidden.shape[:2]
    size = batch
    if hidden.is_cpu and calls[0].given.get("cache") is None:
        size = max(TOKENS_PER_THREAD * torch.get_num_threads() // length, 1)
    results, steps = [], [call.layer.block.bind() for call in calls]
    for start in range(0, batch, size):
        part = _Part(calls, slice(start, start + size) if size < batch else None, skip_padding)
        rows = part.tokens.pack(part.of(hidden))
        # All that may wait for the device comes before the first layer.
        for step, attend in zip(steps, list(map(part.attention, calls)), strict=True):
            rows = step(rows, attend)
        results.append(part.tokens.unpack(rows))
    return results[0] if len(results) == 1 else torch.cat(results)


class _Part:
    """Holds some sequences of a batch. What several layers are given is prepared once."""

    def __init__(self, calls: Sequence[Call], sequences: slice | None, skip_padding: bool) -> None:
        self.sequences = sequences
        self.sights: dict[object, Sight] = {}
        for call in calls:
            if call.sight_key not in self.sights:
                sight = call.sight
                self.sights[call.sight_key] = sight._replace(mask=self.of(sight.mask))
        hidden, is_decoder = self.of(calls[0].hidden), calls[0].layer.shape.is_decoder
        self.tokens = packing.arrange(hidden, list(self.sights.values()), is_decoder, skip_padding)
        self.bias = self.of(calls[0].given.get("position_bias"))  # T5's first layer hands it to the others.
        self._attends: dict[object, packing.Attend] = {}
        self._angles: dict[int, list[Tensor]] = {}

    def of(self, tensor: Any) -> Any:
        is_shared = tensor is None or self.sequences is None or len(tensor) == 1
        return tensor if is_shared else tensor[self.sequences]

    def attention(self, call: Call) -> packing.Attend:
        if (key := call.sight_key) not in self._attends:
            self._attends[key] = self.tokens.attention(self.sights[key], self.bias)
        mix, turn, block = self._attends[key], self._rotation(call), call.layer.block
        cache, turns_values = call.given.get("cache"), vars(block.attention).get("rotary_value")

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            if turn is not None:
                query, key, value = turn(query), turn(key), turn(value) if turns_values else value
            if cache is not None:
                stored = (self.tokens.unpack(each).transpose(1, 2) for each in (key, value))
                cache.update(*stored, block.attention.layer_idx, kwargs={})
            return mix(query, key, value, scale)

        return attend

    def _rotation(self, call: Call) -> Callable[[Tensor], Tensor] | None:
        if (given := call.angles) is None:
            return None
        if id(given) not in self._angles:
            size = self.tokens.batch, self.tokens.length, -1
            tables = (
                self.tokens.pack(self.of(each).expand(size))[:, None] for each in call.cosines_and_sines()
            )
            self._angles[id(given)] = list(tables)
        return partial(_rotated, call.layer.shape.positions == "rotary", *self._angles[id(given)])


def _rotated(adjacent: bool, cosines: Tensor, sines: Tensor, heads: Tensor) -> Tensor:
    if adjacent:
        partners = torch.stack([-heads[..., 1::2], heads[..., ::2]], dim=-1).flatten(-2)
    else:
        first, second = heads.chunk(2, dim=-1)
        partners = torch.cat([-second, first], dim=-1)
    return torch.addcmul(heads * cosines, partners, sines).to(heads.dtype)
