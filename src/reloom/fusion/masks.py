"""Reads attention masks, without waiting for the device that holds them."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

# markuplm masks with -10000, which bfloat16 rounds to -9984. The others use their dtype's minimum.
MASKED = -9000.0


class Sight(NamedTuple):
    """Holds what one layer's queries see."""

    mask: Tensor | None  # [batch or 1, heads or 1, length or 1, length]
    causal: bool  # This counts only if there is no mask.
    # SDPA with a boolean mask gives zeros to a query that sees nothing. Elsewhere it averages every position.
    blind_gives_zeros: bool
    is_eager: bool = False


def seen(mask: Tensor) -> Tensor:
    """Is true wherever a key has any weight. An axis that the mask only repeats has the size 1."""
    for axis in (1, 2):
        if not mask.stride(axis):
            mask = mask.narrow(axis, 0, 1)
    return mask > MASKED if mask.is_floating_point() else mask.bool()


def is_hard(mask: Tensor) -> Tensor:
    """Tells whether each key is either hidden or left as it is."""
    if not mask.is_floating_point():
        return mask.new_ones((), dtype=torch.bool)
    return ((mask == 0) | (mask <= MASKED)).all()


def real_tokens(sights: Sequence[Sight], size: tuple[int, int]) -> Tensor:
    """Is true, in `[batch, length]`, on the tokens that any query sees. The rest is padding."""
    keys = (seen(sight.mask).flatten(1, 2).any(dim=1) for sight in sights if sight.mask is not None)
    real: Tensor = reduce(torch.logical_or, keys)
    return real.expand(size)


def needed_tokens(real: Tensor, sights: Sequence[Sight], is_decoder: bool) -> Tensor:
    """Adds the padding that is computed even when padding is skipped.

    Poolers and classifiers read the first position whatever the mask says. In a decoder, generation reads the
    last, and a loss reads the one before each real token.
    """
    needed = real.clone()
    needed[:, 0] = True
    if is_decoder:
        needed[:, -1] = True
        needed[:, :-1] |= real[:, 1:]
    for mask, _, blind_gives_zeros, _ in sights:
        if mask is not None and not blind_gives_zeros:
            is_blind = ~seen(mask).any(dim=3).all(dim=1)
            needed |= (needed & is_blind).any(dim=1, keepdim=True)
    return needed


def window_of(mask: Tensor, real: Tensor) -> Tensor:
    """Gives four integers: if every query sees just the real tokens; if every real query sees just those within
    a window; and how far that window reaches to the left and to the right.
    """
    visible, keys, queries = seen(mask), real[:, None, None], real[:, None, :, None]
    hard = is_hard(mask)
    is_full = hard & (visible == keys).all()
    if visible.shape[2] == 1:
        return torch.stack([is_full, *[torch.zeros_like(is_full)] * 3]).long()
    positions = torch.arange(real.shape[1], device=real.device)
    distance = positions[:, None] - positions
    used = distance * (visible & queries).flatten(0, 1).any(dim=0)
    left, right = used.max(), -used.min()
    band = keys & (distance <= left) & (-distance <= right)
    return torch.stack([is_full.long(), (hard & ((visible == band) | ~queries).all()).long(), left, right])
