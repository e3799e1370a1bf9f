"""Lays a batch out as rows of tokens, with or without its padding, and runs attention on those rows."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reloom.kernels.fast_linear import MAX_ROWS, kernel_rows

# markuplm masks with -10000, which bfloat16 rounds to -9984. The others use their dtype's minimum.
MASKED = -9000.0
TOKENS_PER_THREAD = 512


def real_tokens(mask: Tensor, batch: int) -> Tensor | None:
    """`[batch, length]`, true on real tokens, if the 4-D `mask` says no more than that."""
    first = mask[:, :1, :1]
    if not torch.equal(mask, first.expand_as(mask)):
        return None
    keys = first[:, 0, 0].expand(batch, -1)
    if keys.dtype is torch.bool:
        return keys
    real = keys == 0
    return real if bool((real | (keys <= MASKED)).all()) else None


class Dense:
    """Every position is a row, and attention is one call with the mask as it came."""

    def __init__(self, hidden: Tensor, mask: Tensor | None, bias: Tensor | None, causal: bool) -> None:
        self.batch, self.length = hidden.shape[:2]
        self.tokens = self.batch * self.length
        self.causal = causal and mask is None
        if bias is None or mask is None:
            self.scores = mask if bias is None else bias.contiguous()
        elif mask.dtype is torch.bool:
            self.scores = torch.where(mask, bias, torch.finfo(bias.dtype).min)
        else:
            self.scores = bias + mask

    def pack(self, padded: Tensor) -> Tensor:
        """`[batch, length, width]` as `[rows, width]`."""
        return _with_spare_rows([padded.reshape(self.tokens, -1)], self.tokens)

    def unpack(self, rows: Tensor) -> Tensor:
        return rows[: self.tokens].view(self.batch, self.length, -1)

    def attend(self, qkv: Tensor, heads: int, scale: float) -> Tensor:
        """From `[rows, 3 * width]` to `[rows, width]`."""
        return _with_spare_rows([self._attend_padded(qkv, heads, scale)], self.tokens)

    def _attend_padded(self, qkv: Tensor, heads: int, scale: float) -> Tensor:
        return _attention(*_split(qkv, heads, 0, self.batch, self.length), self.scores, scale, self.causal)


class _Group(NamedTuple):
    """Sequences of one length, which lie side by side in the packed rows."""

    start: int
    sequences: int
    length: int
    unseen: int  # 1 if each starts with a masked token, which asks but is never looked at


class Packed(Dense):
    """Only real tokens are rows. Attention puts the padding back, which suits devices where calls are dear.

    A masked first position is computed too, because poolers and classifiers read it whatever the mask says.
    """

    def __init__(self, hidden: Tensor, mask: Tensor | None, bias: Tensor | None, real: Tensor) -> None:
        super().__init__(hidden, mask, bias, causal=False)
        keys = real.cpu().numpy()
        kept = keys.copy()
        kept[:, 0] = keys.any(axis=1)
        sizes = np.stack([kept.sum(axis=1), kept[:, 0] & ~keys[:, 0]], axis=1).tolist()
        order = np.array(sorted(range(self.batch), key=sizes.__getitem__))
        ranks, positions = kept[order].nonzero()
        self.index = torch.from_numpy(order[ranks] * self.length + positions).to(hidden.device)
        self.groups: list[_Group] = []
        self.tokens = 0
        for (length, unseen), same in groupby(sorted(sizes)):
            if length:
                self.groups.append(_Group(self.tokens, len(list(same)), length, unseen))
                self.tokens += self.groups[-1].sequences * length

    def pack(self, padded: Tensor) -> Tensor:
        rows = padded.reshape(self.batch * self.length, -1).index_select(0, self.index)
        return _with_spare_rows([rows], self.tokens)

    def unpack(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(self.batch * self.length, rows.shape[1])
        return padded.index_copy_(0, self.index, rows[: self.tokens]).view(self.batch, self.length, -1)

    def attend(self, qkv: Tensor, heads: int, scale: float) -> Tensor:
        return self.pack(self._attend_padded(self.unpack(qkv).flatten(0, 1), heads, scale))


class ByLength(Packed):
    """Attention is one unmasked call for each length, so no padding is computed at all."""

    def __init__(self, hidden: Tensor, bias: Tensor | None, real: Tensor) -> None:
        super().__init__(hidden, None, None, real)
        self.biases = [None if bias is None else self._bias_of(group, bias) for group in self.groups]

    def _bias_of(self, group: _Group, bias: Tensor) -> Tensor:
        start, sequences, length, unseen = group
        index = self.index[start : start + sequences * length].view(sequences, length)
        sequence, position = index[:, :1, None] // self.length, index % self.length
        each = bias.expand(self.batch, -1, self.length, self.length)
        picked = each[sequence, :, position[:, :, None], position[:, None, unseen:]]
        return picked.permute(0, 3, 1, 2).contiguous()

    def attend(self, qkv: Tensor, heads: int, scale: float) -> Tensor:
        pieces = []
        for (start, sequences, length, unseen), bias in zip(self.groups, self.biases, strict=True):
            query, key, value = _split(qkv, heads, start, sequences, length)
            if unseen:
                key, value = key[:, :, 1:], value[:, :, 1:]
            pieces.append(_attention(query, key, value, bias, scale, causal=False))
        return _with_spare_rows(pieces, self.tokens)


def arrange(
    hidden: Tensor, mask: Tensor | None, bias: Tensor | None, causal: bool, skip_padding: bool
) -> Iterator[tuple[slice, Dense]]:
    """Parts of the batch, each in the cheapest arrangement that gives stock results on real tokens."""
    real = real_tokens(mask, len(hidden)) if mask is not None and skip_padding else None
    if real is not None and not real.any():
        real = None
    for part in _parts(hidden, real):
        states, part_bias = hidden[part], _part_of(bias, part)
        if real is None:
            yield part, Dense(states, _part_of(mask, part), part_bias, causal)
        elif real[part].all():
            yield part, Dense(states, None, part_bias, causal=False)
        elif _calls_are_cheap(hidden):
            yield part, ByLength(states, part_bias, real[part])
        else:
            yield part, Packed(states, _part_of(mask, part), part_bias, real[part])


def _parts(hidden: Tensor, real: Tensor | None) -> list[slice]:
    """Runs of sequences small enough for their activations to stay in the CPU's cache and its allocator."""
    batch, length = hidden.shape[:2]
    limit = min(TOKENS_PER_THREAD * torch.get_num_threads(), MAX_ROWS - 512)
    if batch * length <= limit or not _calls_are_cheap(hidden):
        return [slice(None)]
    sizes = np.full(batch, length) if real is None else real.sum(dim=1).numpy()
    total = int(sizes.sum())
    # Each sequence joins the part that holds its first token. Empty ones join a neighbour.
    numbers = (sizes.cumsum() - sizes) * -(-total // limit) // total
    filled = sizes.nonzero()[0]
    starts = [0, *filled[1:][np.diff(numbers[filled]) > 0].tolist()]
    return [slice(start, stop) for start, stop in pairwise([*starts, batch])]


def _part_of(scores: Tensor | None, part: slice) -> Tensor | None:
    return scores if scores is None or len(scores) == 1 else scores[part]


def _calls_are_cheap(hidden: Tensor) -> bool:
    return hidden.is_cpu


def _split(qkv: Tensor, heads: int, start: int, sequences: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the rows from `start`, each `[sequences, heads, length, head size]`.

    One op in place of a slice, a view and a permutation, which a short input would notice.
    """
    size = qkv.shape[1] // (3 * heads)
    row, column = qkv.stride()
    strides = (heads * size * column, length * row, size * column, row, column)
    offset = int(qkv.storage_offset()) + start * row
    query, key, value = qkv.as_strided((3, sequences, heads, length, size), strides, offset).unbind()
    return query, key, value


def _attention(
    query: Tensor, key: Tensor, value: Tensor, scores: Tensor | None, scale: float, causal: bool
) -> Tensor:
    """From `[sequences, heads, length, head size]` to `[tokens, heads * head size]`."""
    if scores is not None and scores.dtype is not torch.bool:
        scores = scores.to(query.dtype)
    mixed = F.scaled_dot_product_attention(query, key, value, scores, is_causal=causal, scale=scale)
    return mixed.transpose(1, 2).reshape(-1, query.shape[1] * query.shape[3])


def _with_spare_rows(pieces: list[Tensor], tokens: int) -> Tensor:
    """`pieces`, joined and filled up with zeros to a row count that has a kernel."""
    last = tokens % MAX_ROWS
    if spare := kernel_rows(last) - last:
        pieces = [*pieces, pieces[0].new_zeros(spare, pieces[0].shape[1])]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)
