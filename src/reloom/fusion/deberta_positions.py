"""DeBERTa's position terms, as tables of keys and of queries by distance."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reloom.native.abi import MOST_LANES
from reloom.native.library import Unsupported


def buckets_by_distance(relative_pos: Any, length: int) -> Tensor:
    """Gives the bucket of each distance from key to query, from `1 - length` to `length - 1`."""
    if type(relative_pos) is not Tensor or relative_pos.shape != (1, length, length):
        raise Unsupported("the relative positions are not the encoder's own")
    square = relative_pos[0].long()
    if not torch.equal(square[1:, 1:], square[:-1, :-1]):
        raise Unsupported("the relative positions do not depend on distance alone")
    return torch.cat([square[0].flip(0), square[1:, 0]])


def tables(
    attention: Any, embeddings: Tensor, buckets: Tensor, project: Callable[[nn.Linear, Tensor], Tensor]
) -> list[Tensor]:
    """Gives what a query is multiplied with, then what a key is. Each is `[features, distances and a margin]`."""
    span, shared = attention.pos_ebd_size, attention.share_att_key
    if embeddings.dim() != 2 or len(embeddings) < 2 * span:
        raise Unsupported("the relative embeddings are not the encoder's own")
    found = []
    for term, name, rows in (
        ("c2p", "key_proj", buckets + span),
        ("p2c", "query_proj", span - buckets.flip(0)),
    ):
        table = embeddings.new_zeros(len(rows), attention.all_head_size)
        if term in attention.pos_att_type:
            rows = rows.clamp(0, 2 * span - 1)
            first, last = int(rows.min()), int(rows.max())
            linear = getattr(attention, name if shared else f"pos_{name}")
            table = project(linear, embeddings[first : last + 1])[rows - first]
        found.append(F.pad(table.float().T, (0, MOST_LANES)).contiguous())
    return found
