"""Rounds a weight to int8, and picks the input features that are spared.

A token that attention uses as a sink has a feature or two hundreds of times larger than the rest. Such an outlier
sets the scale of its whole block, and magnifies the rounding of its column of the weight. Outliers show in the
parameters, so no calibration is needed: their gains in the norms stand out, and so do their columns.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from reloom.native import abi

Outliers = tuple[int, ...]
_ODD_GAIN, _ODD_COLUMN = 0.25, 2.0


def outliers_by_gain(gains: Iterable[Tensor]) -> Outliers:
    """Gives the features whose gains, in some norms of one width, lie furthest from the usual one."""
    sizes = torch.stack([each.detach().float().abs() for each in gains])
    oddness = (sizes / sizes.median(dim=1, keepdim=True).values - 1).abs().sum(dim=0)
    return _largest(oddness, _ODD_GAIN)


def outliers_by_column(weight: Tensor) -> Outliers:
    """Gives the features whose columns of `[out, in]` are longest, beside the others of their blocks."""
    lengths = weight.detach().float().square().sum(dim=0).sqrt()
    return _largest(
        torch.cat([each / each.median() for each in torch.split(lengths, abi.INT8_BLOCK)]), _ODD_COLUMN
    )


def _largest(scores: Tensor, least: float) -> Outliers:
    values, features = scores.nan_to_num(0).sort(descending=True, stable=True)
    return tuple(features[values > least][: abi.MOST_OUTLIERS].tolist())


def rounded(weight: Tensor, outliers: Outliers, adds_pairs: bool, into: Tensor) -> list[Tensor]:
    """Fills `into`, and gives each row's scale and sum in each block, and the columns of the outliers."""
    outputs, inputs = weight.shape
    padded = weight.new_zeros(outputs, inputs + -inputs % abi.INT8_BLOCK, dtype=torch.float32)
    padded[:, :inputs] = weight
    columns = padded[:, list(outliers)].contiguous()
    padded[:, list(outliers)] = 0
    blocks = padded.view(outputs, -1, abi.INT8_BLOCK)
    largest = blocks.abs().amax(dim=2)
    if adds_pairs:  # Rounding adds at most 1 to a pair's 127, and 128 * 255 still fits.
        largest = largest.maximum((blocks[..., ::2] + blocks[..., 1::2]).abs_().amax(dim=2))
    scales = largest.div_(127).clamp_(min=1e-30)
    blocks.div_(scales[..., None]).round_()
    into.copy_(padded[:, : into.shape[1]])
    return [scales, blocks.sum(dim=2), columns]
