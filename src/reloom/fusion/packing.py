"""Lays a batch out as rows of tokens, with or without its padding, and runs attention on those rows."""

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from reloom.fusion import masks
from reloom.fusion.masks import Sight

# It takes queries, keys and values as `[rows, heads, head size]` and a scale, and gives `[rows, width]`.
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
_WHOLE = (-1, -1)


class Dense:
    """Every position is a row, and attention is one call with the mask as it came."""

    def __init__(self, hidden: Tensor) -> None:
        self.batch, self.length = hidden.shape[:2]

    def pack(self, padded: Tensor) -> Tensor:
        """Turns `[batch, length, ...]` into `[rows, ...]`."""
        return padded.flatten(0, 1)

    def unpack(self, rows: Tensor) -> Tensor:
        return rows.view(self.batch, self.length, *rows.shape[1:])

    def attention(self, sight: Sight, bias: Tensor | None) -> Attend:
        scores, causal = sight.mask, sight.causal and sight.mask is None
        # Eager attention loses a blind query's scores in float16's minimum. SDPA adds in float32, and would not.
        is_blind = None
        if scores is not None and scores.dtype is torch.float16 and sight.is_eager:
            is_blind = (scores == torch.finfo(scores.dtype).min).all(dim=3, keepdim=True)
        if bias is not None:
            if scores is None:
                scores = bias.contiguous()
            elif scores.dtype is torch.bool:
                scores = torch.where(scores, bias, torch.finfo(bias.dtype).min)
            else:
                scores = bias + scores

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            own = scores if scores is None or scores.dtype is torch.bool else scores.to(query.dtype)
            query, key, value = (self.unpack(each).transpose(1, 2) for each in (query, key, value))
            query = query if is_blind is None else query.masked_fill(is_blind, 0)
            return self.pack(_sdpa(query, key, value, scale, own, causal).transpose(1, 2).flatten(2))

        return attend


class Packed(Dense):
    """Only the needed tokens are rows. Attention runs on them as they lie if it can, or else restores padding."""

    def __init__(
        self, hidden: Tensor, needed: NDArray[Any], real: NDArray[Any], windows: dict[int, list[int]]
    ) -> None:
        super().__init__(hidden)
        self.needed, self.real, self.windows, self.device = needed, real, windows, hidden.device
        self.index = self._sent(np.flatnonzero(needed))

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.index)

    def unpack(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(self.batch * self.length, *rows.shape[1:])
        padded.index_copy_(0, self.index, rows)
        return padded.view(self.batch, self.length, *rows.shape[1:])

    def attention(self, sight: Sight, bias: Tensor | None) -> Attend:
        restoring, window = super().attention(sight, bias), self._window(sight)
        if bias is not None or window is None:
            return restoring
        counts = [each.sum(axis=1) for each in (self.needed, self.real)]
        starts = [self._sent(np.concatenate([[0], each.cumsum()]).astype(np.int32)) for each in counts]
        longest = [int(each.max()) for each in counts]
        is_key = self.real[self.needed]
        key_rows = None if is_key.all() else self._sent(np.flatnonzero(is_key))

        def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            kernel = _variable_length_kernel(query, window)
            if kernel is None or not query.dtype == key.dtype == value.dtype:
                return restoring(query, key, value, scale)
            if key_rows is not None:
                key, value = key.index_select(0, key_rows), value.index_select(0, key_rows)
            options = {"scale": scale, "window_size": window}
            if key.shape[1] != query.shape[1]:
                options["enable_gqa"] = True
            return kernel(query, key, value, *starts, *longest, **options).flatten(1)

        return attend

    def _window(self, sight: Sight) -> tuple[int, int] | None:
        """Gives this sight as variable-length attention names it, or None if it has no such name."""
        is_full, is_band, left, right = self.windows[id(sight.mask)]
        if not self.real.any(axis=1).all():
            return None
        if is_full:
            return _WHOLE
        # A window counts rows, so it needs the real tokens to be the rows, and to have no holes.
        has_holes = (self.real[:, 1:] > self.real[:, :-1]).any()
        return (left, right) if is_band and not has_holes and (self.needed == self.real).all() else None

    def _sent(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)


def arrange(hidden: Tensor, sights: Sequence[Sight], is_decoder: bool, skip_padding: bool) -> Dense:
    """Skipping padding waits for the device once, here, to learn how many rows there are."""
    given = [sight.mask for sight in sights if sight.mask is not None]
    if not skip_padding or len(given) < len(sights):
        return Dense(hidden)
    size = hidden.shape[0], hidden.shape[1]
    real = masks.real_tokens(sights, size)
    facts = [
        masks.needed_tokens(real, sights, is_decoder),
        real,
        *(masks.window_of(each, real) for each in given),
    ]
    fetched = torch.cat([each.flatten().int() for each in facts]).cpu().numpy()
    flags, windows = np.split(fetched, [2 * real.numel()])
    needed, real_flags = flags.astype(bool).reshape(2, *size)
    if needed.all():
        return Dense(hidden)
    return Packed(
        hidden, needed, real_flags, dict(zip(map(id, given), windows.reshape(-1, 4).tolist(), strict=True))
    )


def _variable_length_kernel(query: Tensor, window: tuple[int, int]) -> Callable[..., Tensor] | None:
    if query.is_cpu:
        return _attend_one_by_one if window == _WHOLE else None
    size = query.shape[2]
    suits_flash = query.is_cuda and query.element_size() == 2 and size % 8 == 0 and size <= 256
    return _flash_attention(query.device) if suits_flash else None


@functools.cache
def _flash_attention(device: torch.device) -> Callable[..., Any] | None:
    if torch.__version__ < "2.13" or not torch.backends.cuda.is_flash_attention_available():
        return None  # Earlier releases lack `varlen_attn`, or some of its keywords.
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn if torch.cuda.get_device_capability(device) >= (8, 0) else None


def _attend_one_by_one(
    query: Tensor, key: Tensor, value: Tensor, queries: Tensor, keys: Tensor, *_: int, scale: float, **__: Any
) -> Tensor:
    """Does what `varlen_attn` does without a window, on a CPU, where a call for each sequence is cheap."""
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    mixed = (
        _sdpa(query[:, :, slice(*asking)], key[:, :, slice(*seen)], value[:, :, slice(*seen)], scale)
        for asking, seen in zip(pairwise(queries.tolist()), pairwise(keys.tolist()), strict=True)
    )
    return torch.cat([each[0].transpose(0, 1) for each in mixed])


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    scores: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    if (group := query.shape[1] // key.shape[1]) > 1:  # A GPU's fast kernels take a mask or groups, not both.
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    return F.scaled_dot_product_attention(query, key, value, scores, is_causal=causal, scale=scale)
