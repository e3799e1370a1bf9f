"""Plain torch in the place of the Triton kernels that hand tokens to their experts and back."""

import torch
from olmo_core.ops import moe


def _gather(tokens, indices, bin_ids, bins, top_k):
    return tokens[indices.long() // top_k]


def _scatter(outputs, indices, bin_ids, weights, bins, top_k):
    indices = indices.long()
    total = outputs.new_zeros(len(weights) // top_k, outputs.shape[1])
    return total.index_add(0, indices // top_k, outputs * weights[indices, None])


def _places(bins, capacity):
    """For each choice in sorted order: its expert, its place there, and whether that is within the capacity."""
    order = torch.arange(bins[-1])
    experts = torch.searchsorted(bins, order.int(), right=True)
    places = order - torch.cat([bins.new_zeros(1), bins])[experts]
    return experts[places < capacity], places[places < capacity], places < capacity


def _binned_gather(tokens, indices, bins, capacity, top_k):
    experts, places, fits = _places(bins, capacity)
    empty = tokens.new_zeros(len(bins), capacity, tokens.shape[1])
    return empty.index_put((experts, places), tokens[indices[fits].long() // top_k])


def _binned_scatter(outputs, indices, weights, bins, top_k):
    experts, places, fits = _places(bins, outputs.shape[1])
    return _scatter(outputs[experts, places], indices[fits], None, weights, bins, top_k)


def install():
    moe.gather, moe.scatter = _gather, _scatter
    moe.binned_gather, moe.binned_scatter = _binned_gather, _binned_scatter
