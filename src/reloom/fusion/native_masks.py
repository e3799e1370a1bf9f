"""Turns masks into what the native kernels take: the tokens to compute, and the run of keys that each sees.

Real tokens go first in each sequence, so one run covers padding, holes, causality, windows and packed documents.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reloom.fusion import masks
from reloom.fusion.layer_shapes import Shape
from reloom.fusion.masks import Sight
from reloom.kernels.launch import Batch
from reloom.native import abi
from reloom.native.library import Unsupported

Flags = NDArray[np.bool_]


def arrange(
    size: tuple[int, int], sights: list[Sight], shape: Shape, skip_padding: bool
) -> tuple[Batch, list[Tensor | None]]:
    """Gives the tokens to compute, and for each sight their spans of keys, or None if they see them all."""
    batch, length = size
    if all(sight.mask is None and not sight.causal for sight in sights):
        return Batch(batch, length, length), [None] * len(sights)
    kept = keys = np.ones(size, bool)
    if all(sight.mask is not None for sight in sights):
        real = masks.real_tokens(sights, size)
        keys = real.numpy()
        if skip_padding:
            kept = masks.needed_tokens(real, sights, shape.is_decoder).numpy()
    is_relative = shape.positions == "disentangled"
    if is_relative:  # DeBERTa's kernel takes distances from the order of the tokens.
        keys = kept
        if (kept[:, 1:] > kept[:, :-1]).any():
            raise Unsupported("relative positions span a hole in the mask")
    order = np.argsort(~keys, axis=1, kind="stable") + np.arange(batch)[:, None] * length
    places = order[kept.ravel()[order]]
    spans = [_spans(sight, keys, kept, places, is_relative) for sight in sights]
    sizes = kept.sum(axis=1)
    starts = np.concatenate([[0], sizes.cumsum()])
    return Batch(batch, length, int(sizes.max()), torch.from_numpy(places), torch.from_numpy(starts)), spans


def _visible(mask: Tensor) -> Flags:
    """Gives `[batch or 1, length or 1, length]`, with one query if they all see the same."""
    if not masks.is_hard(mask):
        raise Unsupported("the mask is soft")
    visible = masks.seen(mask).numpy()
    if visible.shape[1] > 1 and (visible != visible[:, :1]).any():
        raise Unsupported("the mask differs between heads")
    return visible[:, 0] if (visible[:, 0] != visible[:, 0, :1]).any() else visible[:, 0, :1]


def _spans(
    sight: Sight, keys: Flags, kept: Flags, places: NDArray[np.intp], blind_averages: bool
) -> Tensor | None:
    ranks, sizes = keys.cumsum(axis=1), kept.sum(axis=1, keepdims=True)
    if sight.mask is None:
        if not sight.causal:
            return None
        first, end = np.zeros_like(ranks), ranks
    else:
        visible = _visible(sight.mask)
        visible = np.broadcast_to(visible, (len(kept), *visible.shape[1:]))
        counts = visible.sum(axis=2, dtype=np.int32)
        if not (kept & (counts != sizes)).any():
            return None
        last = kept.shape[1] - 1 - visible[..., ::-1].argmax(axis=2)
        first = np.where(counts, np.take_along_axis(ranks, visible.argmax(axis=2), axis=1) - 1, 0)
        end = np.where(counts, np.take_along_axis(ranks, last, axis=1), 0)
        if (kept & (end - first != counts)).any():
            raise Unsupported("a token sees keys that are not one run")
        if blind_averages:
            first, end = np.where(counts, first, abi.AVERAGES), np.where(counts, end, sizes)
        elif not sight.blind_gives_zeros and (kept & (counts == 0)).any():
            raise Unsupported("a token sees no key")
    spans = np.broadcast_to(np.stack([first, end], axis=-1), (*kept.shape, 2)).reshape(-1, 2)[places]
    return torch.from_numpy(spans.astype(np.int32))
