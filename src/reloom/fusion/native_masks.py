"""Reads attention masks for the native kernels: which tokens to compute, and the run of keys that each sees.

One run for each token covers padding, causal masks, sliding windows and packed documents alike.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reloom.fusion.layer_shapes import Shape
from reloom.fusion.packing import MASKED
from reloom.kernels.launch import Batch
from reloom.native.library import Unsupported

Flags = NDArray[np.bool_]


class Sight(NamedTuple):
    """What one layer's queries see."""

    mask: Tensor | None  # [batch or 1, heads or 1, length or 1, length]
    causal: bool  # if there is no mask
    blind_gives_zeros: bool  # as in SDPA with a boolean mask; elsewhere such a query averages every position


def arrange(
    size: tuple[int, int], sights: list[Sight], shape: Shape, skip_padding: bool
) -> tuple[Batch, list[Tensor | None]]:
    """The tokens to compute, and for each sight their spans of keys, or None if they see their whole sequence."""
    batch, length = size
    if all(sight.mask is None and not sight.causal for sight in sights):
        return Batch(batch, length, length), [None] * len(sights)
    visible = [None if sight.mask is None else _visible(sight.mask) for sight in sights]
    kept = np.ones(size, bool)
    if skip_padding:
        real = np.logical_or.reduce([np.broadcast_to(_real(each, shape), size) for each in visible])
        kept = _with_positions_that_heads_read(real, shape) if real.any() else kept
    spans = [_spans(each, sight, kept) for each, sight in zip(visible, sights, strict=True)]
    if kept.all():
        return Batch(batch, length, length), spans
    sizes = kept.sum(axis=1)
    places, starts = np.flatnonzero(kept), np.concatenate([[0], sizes.cumsum()])
    return Batch(batch, length, int(sizes.max()), torch.from_numpy(places), torch.from_numpy(starts)), spans


def _visible(mask: Tensor) -> Flags:
    """`[batch or 1, length or 1, length]`, with one query if they all see the same."""
    for axis in (1, 2):
        first = mask.narrow(axis, 0, 1)
        if mask.shape[axis] == 1 or not mask.stride(axis) or _all_equal(mask, first):
            mask = first
        elif axis == 1:
            raise Unsupported("the mask differs between heads")
    if mask.is_floating_point():
        seen = mask == 0
        if not (seen | (mask <= MASKED)).all():
            raise Unsupported("the mask is soft")
        mask = seen
    return mask[:, 0].numpy(force=True)


def _all_equal(mask: Tensor, first: Tensor) -> bool:
    if mask.dtype is torch.bool:  # NumPy compares bytes many times faster
        return bool((mask.numpy() == first.numpy()).all())
    return torch.equal(mask, first.expand_as(mask))


def _real(visible: Flags | None, shape: Shape) -> Flags:
    """Everything, unless the mask is of a form that this model makes from padding."""
    if visible is not None and visible.shape[1] == 1:
        return visible[:, 0]
    if visible is not None and shape.masks_mix_padding:
        see_themselves = visible.diagonal(axis1=1, axis2=2)
        if (visible.any(axis=1) == see_themselves).all():
            return see_themselves
    return np.ones(1, bool)


def _with_positions_that_heads_read(real: Flags, shape: Shape) -> Flags:
    """Poolers read the first. In a decoder, a loss reads the one before a token, and generation the last."""
    kept = real.copy()
    kept[:, -1 if shape.is_decoder else 0] = real.any(axis=1)
    if shape.is_decoder:
        kept[:, :-1] |= real[:, 1:]
    return kept


def _spans(visible: Flags | None, sight: Sight, kept: Flags) -> Tensor | None:
    ranks = kept.cumsum(axis=1)  # how many are kept up to and with each position
    if visible is None:
        if not sight.causal:
            return None
        first, end = np.zeros_like(ranks), ranks
    else:
        visible = np.broadcast_to(visible, (len(kept), *visible.shape[1:]))
        counts = visible.sum(axis=2, dtype=np.int32)
        last = kept.shape[1] - 1 - visible[..., ::-1].argmax(axis=2)
        first = np.where(counts, np.take_along_axis(ranks, visible.argmax(axis=2), axis=1) - 1, 0)
        end = np.where(counts, np.take_along_axis(ranks, last, axis=1), 0)
        if (kept & (end - first != counts)).any():
            raise Unsupported("a token sees keys that are not one run")
        if not sight.blind_gives_zeros and (kept & (counts == 0)).any():
            raise Unsupported("a token sees no key")
        if not (kept & (counts != ranks[:, -1:])).any():
            return None
    spans = np.broadcast_to(np.stack([first, end], axis=-1), (*kept.shape, 2))[kept]
    return torch.from_numpy(np.ascontiguousarray(spans, np.int32))
